"""Downloads what the tests need while there is still a network, and prints where it is."""

from huggingface_hub.constants import HF_HOME

from dit.metrics import dinov2
from dit.weights.latent_spaces import vae_folder
from pipeline.stages.genppl import fetch_scorer

if __name__ == "__main__":
    dinov2.fetch_weights(dinov2.MODELS["dinov2-small"][0])
    fetch_scorer("distilbert/distilgpt2")
    vae_folder("stabilityai/sd-vae-ft-ema")  # `dit doctor quickstart` looks for it
    print(HF_HOME)
