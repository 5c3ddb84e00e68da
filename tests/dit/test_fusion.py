"""The arithmetic outside the blocks, compiled, against the same arithmetic called operator by operator."""

import copy

import pytest
import torch
from torch.profiler import profile

from benchmarks.launches import count_calls
from dit.execution import Execution
from dit.kernels.fusion import fusing
from dit.models.config import Routing
from dit.randomness import RowRandom
from dit.training import training_loss
from tests.support import joined, relative_error, taught_batch, taught_model

pytestmark = pytest.mark.slow


def test_compiled_draws_are_the_same_and_take_one_eager_operator_whatever_their_purpose():
    random = RowRandom.of(torch.arange(5), "test")
    with fusing(True):
        uniform, _ = random.uniform("a", (3, 7)), random.normal("a", (3, 7))
        with profile() as profiler, torch.compiler.set_stance("fail_on_recompile"):
            normal = random.normal("b", (3, 7))
    assert torch.equal(uniform, random.uniform("a", (3, 7)))
    assert relative_error(normal, random.normal("b", (3, 7))) < 1e-7
    assert count_calls(profiler) == {"aten::__xor__": 1, "compiled": 1}


def test_the_speedruns_terms_and_gradients_are_the_same():
    plain = taught_model()
    fused, batch = copy.deepcopy(plain).set_execution(Execution(compile=True)), taught_batch(plain, torch.arange(4))
    ours, expected = (training_loss(model, batch, Routing(range(1, 3), 4)) for model in (fused, plain))
    (ours["loss"] + expected["loss"]).backward()
    assert relative_error(*(torch.stack([*terms.values()]) for terms in (ours, expected))) < 1e-5
    gradients = ({name: x.grad for name, x in model.named_parameters()} for model in (fused, plain))
    assert relative_error(*map(joined, gradients)) < 1e-4
