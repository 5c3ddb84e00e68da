"""Stored loss curves, which catch any drift in the initial weights, the data, the losses or the optimizer."""

import pytest

from tests.support import FIXTURES, losses, read_json

IMAGES = (
    "--size 16 --model.depth 3 --model.width 32 --model.heads 2 --model.patch 1 --model.classes 2 --model.dropout 0"
)
FLAGS = {
    "ddpm": IMAGES,
    "flow": f"{IMAGES} --model.objective flow --model.swiglu --model.rms-norm --model.qk-norm --model.rotary "
    "--times logit-normal --direction-loss --routing-share 0.5 --routing-blocks 1 2 --routing-until 12",
    "langflow": "--langdit.dropout 0",
    "plaid": "--langdit.dropout 0 --langdit.formulation plaid",
}


@pytest.mark.parametrize("objective", FLAGS)
def test_twenty_steps_give_the_stored_losses(dit, objective, recipe, text_recipe, prose):
    is_text = "langdit" in FLAGS[objective]
    file, data = (text_recipe, prose) if is_text else (recipe, FIXTURES / "format-2/image-run/latents")
    dit.ok("train", file, *FLAGS[objective].split(), data=data, out="run", precision="fp32")
    assert losses("run") == pytest.approx(read_json(FIXTURES / "loss-curves.json")[objective], rel=1e-3)
