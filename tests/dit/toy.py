"""Small text models, and a source whose entropy is known."""

import math

import torch

from dit.batch import Batch
from dit.components import find
from dit.models.building import build
from dit.models.langdit_config import LangDiTConfig, switches_of
from dit.objectives.base import Objective, Request, find_sampler

STAY = 0.8
ENTROPY = (math.log(8) - 15 * (STAY * math.log(STAY) + (1 - STAY) * math.log((1 - STAY) / 7))) / 16


def text_config(preset="R1", formulation="langflow", **changes):
    width = changes.get("width", 32)
    codes = {"code_width": 16, "radius": 1} if formulation == "plaid" else {"code_width": width, "radius": width**0.5}
    shape = {"vocabulary": 8, "length": 16, "depth": 2, "width": width, "heads": 4, "narrow_condition_width": 16}
    unused = {"detach_shortcut": False, "calibrate_shortcut": False} if formulation == "plaid" else {}
    return LangDiTConfig(formulation=formulation, **shape | codes | switches_of(preset) | unused | changes)


def text_model(*arguments, randomised=True, **changes):
    torch.manual_seed(1)
    model = build(text_config(*arguments, **changes))
    for name, parameter in model.named_parameters():
        if randomised and not name.startswith("schedule"):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def chains(count, seed=0):
    """Each token is the one before plus 1 with probability STAY, and else any of the other seven."""
    generator = torch.Generator().manual_seed(seed)
    other = torch.randint(2, 9, (count, 16), generator=generator)
    moves = torch.where(torch.rand(count, 16, generator=generator) < STAY, 1, other)
    moves[:, 0] = torch.randint(8, (count,), generator=generator)
    return moves.cumsum(1) % 8


def true_nll(tokens):
    stays = (tokens.diff() % 8 == 1).double()
    return math.log(8) - (stays * math.log(STAY) + (1 - stays) * math.log((1 - STAY) / 7)).sum(1)


def text_batch(rows=8, step=10**6, tokens=None):
    return Batch.of({"tokens": chains(rows, step) if tokens is None else tokens}, 0, step, rows, "test")


def text_loss(formulation, moments=None, **settings):
    objective = find(Objective, formulation, {})
    loss = objective(None, objective.Settings(**settings))
    if moments is not None:
        loss.moments.copy_(torch.tensor(moments))
    return loss


def generate_text(model, random, length, steps, temperature):
    noise = random.normal("start", (length, model.config.code_width))
    return find_sampler(model.config)()(model, noise, Request(steps, random, temperature=temperature))
