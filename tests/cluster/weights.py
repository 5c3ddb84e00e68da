"""Downloads what the tests need while there is still a network, and prints where it is."""

from huggingface_hub.constants import HF_HOME

from dit.metrics import dinov2

if __name__ == "__main__":
    dinov2.fetch_weights(dinov2.MODELS["dinov2-small"][0])
    print(HF_HOME)
