"""The real DeepSpeed engine against plain PyTorch. Each check runs on every rank, under ZeRO 1, 2 and 3."""

import copy
import gc
import itertools
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from dit.execution import Execution
from dit.models.config import Routing
from dit.models.routing import Route
from dit.randomness import RowRandom
from dit.training import training_loss
from infra.engine import memory
from infra.engine.flat import FlatBlock
from infra.engine.optimizer import AdamW, ParameterGroup
from infra.engine.zero import Engine
from infra.errors import UserError
from tests import imitation
from tests.dit.toy import text_batch, text_loss, text_model
from tests.infra.engines import RATE, Problem
from tests.infra.traffic import Traffic
from tests.support import joined, launch, random_model, relative_error, taught_batch, taught_model

BLOCKS = ("adaln-zero", "adaln", "cross-attention", "in-context")
STAGES = (1, 2, 3)
FP32, BF16 = torch.float32, torch.bfloat16


def in_process_group(check, rank):
    with rank.process_group():
        check(rank)


def on_ranks(count, check):
    launch(partial(in_process_group, check), count)


def check_equals_plain_adamw(rank):
    adamw = AdamW(betas=(0.8, 0.95), weight_decay=0.1, clip_norm=0.5, ema_decay=0.9)
    problem = Problem(random_model(width=84), global_batch=12)  # large enough to be updated in pieces
    start = joined(problem.model.state_dict())
    expected, norm = problem.plain_training(adamw, steps=6)
    assert norm > adamw.clip_norm
    for zero in STAGES:
        engine = problem.engine(rank, adamw, zero=zero, dtype=FP32, micro_batch=2)
        for step in range(6):
            numbers = engine.step(problem.micro_batches(step), RATE)
        assert numbers["grad_norm"].item() == pytest.approx(norm.item(), rel=1e-5)
        state = engine.gather()
        assert state.updates == 6
        for part in expected if rank.is_leader else ():
            origin = start if part in ("raw", "ema") else 0
            assert relative_error(joined(state.parts[part]) - origin, joined(expected[part]) - origin) < 1e-4, (
                zero,
                part,
            )


@pytest.mark.parametrize("ranks", [1, 3])
def test_weights_moments_and_ema_equal_plain_adamw(ranks):
    on_ranks(ranks, check_equals_plain_adamw)


def check_gradients(rank):
    """The micro-batch does not change the gradient."""
    problem = Problem(random_model(), global_batch=32 * rank.count)
    for zero, micro_batch in itertools.product(STAGES, (2, 32)):
        assert problem.gradient_error(rank, zero=zero, dtype=FP32, micro_batch=micro_batch) < 1e-5
        assert problem.gradient_error(rank, zero=zero, dtype=BF16, micro_batch=micro_batch) < 0.02


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_gradients_equal_the_plain_models_with_and_without_16_way_accumulation(ranks):
    on_ranks(ranks, check_gradients)


@pytest.mark.parametrize("conditioning", BLOCKS)
def test_every_kind_of_block_trains(conditioning):
    def check(rank):
        problem = Problem(random_model(conditioning=conditioning), global_batch=4)
        assert problem.gradient_error(rank, zero=3, dtype=FP32, micro_batch=2) < 1e-5

    on_ranks(1, check)


@pytest.mark.slow
def test_the_compiled_path_gives_the_same_gradients_from_one_compilation():
    from torch._dynamo.utils import counters

    def check(rank):
        problem = Problem(random_model(), global_batch=32)
        torch.compiler.reset()
        counters.clear()
        assert problem.gradient_error(rank, zero=2, dtype=BF16, micro_batch=2, compile=True) < 0.02
        assert counters["stats"]["unique_graphs"] == 4  # the block, the norm, the scalars and the update
        assert problem.gradient_error(rank, zero=3, dtype=BF16, micro_batch=2, compile=True) < 0.02

    on_ranks(1, check)


def check_sums_are_float32(rank):
    """In bf16, adding a thousandth of the sum to it changes nothing."""
    problem = Problem(random_model(depth=1), global_batch=33 * rank.count)
    for zero in STAGES:
        engine = problem.engine(rank, AdamW(), zero=zero, dtype=BF16, micro_batch=1)
        rows = torch.tensor([5])
        small_ones_lost, whole = (
            engine.step([(rows, 1.0)] + [(rows, factor)] * 32, 0.0)["grad_norm"].item() for factor in (0.0, 2**-10)
        )
        assert whole / small_ones_lost == pytest.approx(1 + 32 / 1024, abs=2e-3), zero


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_gradients_are_summed_in_float32(ranks):
    on_ranks(ranks, check_sums_are_float32)


def check_static_buffers(rank):
    problem = Problem(random_model(), global_batch=8)
    with pytest.MonkeyPatch.context() as patch:
        imitation.graphs(patch)
        for zero, micro_batch in itertools.product((1, 2), (1, 8 // rank.count)):
            options = {"zero": zero, "micro_batch": micro_batch, "cuda_graphs": True}
            assert problem.gradient_error(rank, dtype=FP32, **options) < 1e-5
            assert problem.gradient_error(rank, dtype=BF16, **options) < 0.02
        in_context = Problem(random_model(conditioning="in-context"), global_batch=8)
        assert in_context.gradient_error(rank, dtype=FP32, **options) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_survive_the_static_buffers_of_graphs(ranks):
    on_ranks(ranks, check_static_buffers)


def check_routing_and_its_end(rank):
    problem, routing = Problem(random_model(rotary=True), global_batch=8), Routing(range(1, 2), 2)
    dense = problem.loss

    def routed(network, batch):
        return dense(partial(network, route=Route.draw(routing, 4, RowRandom.of(batch[0], "route"))), batch)

    with pytest.MonkeyPatch.context() as patch:
        imitation.graphs(patch)
        for zero in STAGES:
            problem.loss, adamw = routed, AdamW(betas=(0.0, 0.999))
            engine = problem.engine(rank, adamw, zero=zero, dtype=FP32, micro_batch=2, cuda_graphs=zero < 3)
            for loss in (routed, dense):
                problem.loss = loss
                engine.change_loss(loss)
                for step in (2, 1, 0):
                    engine.step(problem.micro_batches(step), 0.0)
                state, (expected, _) = engine.gather(), problem.plain_training(adamw, steps=1)
                if rank.is_leader:
                    assert relative_error(joined(state.parts["exp_avg"]), joined(expected["exp_avg"])) < 1e-5


def check_the_speedrun(rank):
    """The first block returns two tensors, and the losses read blocks of two lengths."""
    problem = Problem(taught_model(path_drop=0.3), global_batch=8)
    problem.loss = lambda model, batch: training_loss(model, taught_batch(model, batch[0]), Routing(range(1, 3), 4))
    with pytest.MonkeyPatch.context() as patch:
        imitation.graphs(patch)
        for zero in STAGES:
            for options in ({"cuda_graphs": zero < 3}, {"activation_checkpointing": True}):
                assert problem.gradient_error(rank, zero=zero, dtype=FP32, micro_batch=2, **options) < 1e-5
            assert problem.gradient_error(rank, zero=zero, dtype=BF16, micro_batch=2) < 0.02


def test_the_speedruns_gradients_equal_the_plain_models_on_two_ranks():
    on_ranks(2, check_the_speedrun)


def check_collectives(rank):
    """Each gradient is sent in bf16 while the backward pass goes on, and under ZeRO-1 only once. So is each weight."""
    problem = Problem(random_model(depth=6, width=96), global_batch=4 * rank.count)
    parameters = len(joined(problem.model.state_dict()))
    for zero, accumulation in ((1, 1), (1, 4), (2, 1), (2, 2), (3, 1)):
        engine = problem.engine(rank, AdamW(), zero=zero, dtype=BF16, micro_batch=4 // accumulation)
        engine.step(problem.micro_batches(0), RATE)
        with Traffic() as traffic:
            engine.step(problem.micro_batches(1), RATE)
        found, names = traffic.collectives(least_bytes=1024), [name for name, _ in traffic.events]
        reduction, gather = {
            1: ("reduce", "broadcast"),
            2: ("reduce", "allgather"),
            3: ("reduce_scatter", "allgather"),
        }[zero]
        times = accumulation if zero > 1 else 1
        assert found.keys() == {reduction, gather}
        assert found[reduction][1] == pytest.approx(2 * times * parameters, rel=0.01)
        if zero < 3:
            assert found[gather][1] == pytest.approx(2 * parameters, rel=0.01)
            assert names.count("allreduce") == 1  # the norm
        else:
            assert 2 * parameters < found[gather][1] < 4.04 * parameters
        assert "mm" in names[names.index(reduction) :]


def check_the_head_leaves_first(rank):
    """Under ZeRO-1 no gradient waits for the next one, and the head's does not wait for the embedding's."""
    model, loss = text_model("R7", "langflow", depth=3, vocabulary=4096), text_loss("langflow")
    execution = Execution(precision="bf16", micro_batch=2)
    groups = dict.fromkeys(model.float32_names(), ParameterGroup())
    batch = text_batch(rows=2)
    engine = Engine(model, loss, batch, AdamW(groups=groups), execution, rank)
    with Traffic() as traffic:
        engine.step([batch], RATE)
    events = traffic.events[[name for name, _ in traffic.events].index("reduce") :]
    bursts = [
        sum(size for _, size in group) for name, group in itertools.groupby(events, lambda x: x[0]) if name == "reduce"
    ]
    assert bursts[0] == 2 * model.head.out.weight.numel()
    assert len(bursts) == 1 + 3 + 1


def test_a_large_heads_gradient_leaves_before_the_blocks_run_backward():
    on_ranks(2, check_the_head_leaves_first)


def check_the_sum_in_bf16(rank):
    """The reference is the float32 sum of the gradients that the ranks have computed in bf16."""
    problem = Problem(random_model(), global_batch=2 * rank.count)
    model = copy.deepcopy(problem.model).cast_weights(BF16)
    engine = problem.engine(rank, AdamW(betas=(0.0, 0.999)), zero=1, dtype=BF16, micro_batch=1)
    engine.step(problem.micro_batches(0), 0.0)
    own = [torch.autograd.grad(problem.loss(model, x)["loss"], [*model.parameters()]) for x in problem.micro_batches(0)]
    names = dict(model.named_parameters())
    dist.all_reduce(expected := sum(joined(dict(zip(names, each, strict=True))).float() for each in own))
    state = engine.gather()
    if rank.is_leader:
        print(error := relative_error(joined(state.parts["exp_avg"]), expected / (2 * rank.count)))
        assert error < 0.01


@pytest.mark.slow
def test_eight_ranks_sum_in_bf16_to_within_a_hundredth():
    on_ranks(8, check_the_sum_in_bf16)


def test_the_collectives_of_a_step_and_routing_on_graphs():
    on_ranks(2, check_collectives_and_routing)


def check_collectives_and_routing(rank):
    check_collectives(rank)
    check_routing_and_its_end(rank)


def check_ema(rank):
    problem = Problem(random_model(), global_batch=8)
    start = joined(problem.model.state_dict()).double()
    for zero in STAGES:
        engine = problem.engine(rank, AdamW(ema_decay=0.9999), zero=zero, dtype=BF16, micro_batch=2)
        expected = 0
        for step in range(8):
            engine.step(problem.micro_batches(step), 1e-2)
            state = engine.gather()
            if rank.is_leader:
                expected = 0.9999 * expected + 0.0001 * joined(state.parts["raw"]).double()
        if rank.is_leader:
            assert relative_error(joined(state.parts["ema"]) - start, expected / (1 - 0.9999**8) - start) < 2e-3, zero


def test_the_ema_follows_the_float32_weights_once_a_step():
    on_ranks(2, check_ema)


def check_non_finite(rank):
    problem = Problem(random_model(), global_batch=8)
    for zero, dtype in itertools.product(STAGES, (FP32, BF16)):
        engine, undisturbed = (
            problem.engine(rank, AdamW(weight_decay=0.1, clip_norm=1.0), zero=zero, dtype=dtype, micro_batch=2)
            for _ in range(2)
        )
        for step, poison in enumerate((float("nan"), float("inf"), 1e30)):
            batches = problem.micro_batches(step)
            if rank.index == 1:
                batches[step % 2] = (batches[step % 2][0], poison)
            assert not engine.step(batches, RATE)["applied"]
            assert engine.step(problem.micro_batches(step), RATE)["applied"]
            undisturbed.step(problem.micro_batches(step), RATE)
        state, expected = engine.gather(), undisturbed.gather()
        assert state.updates == 3
        for part in state.parts if rank.is_leader else ():
            assert torch.equal(joined(state.parts[part]), joined(expected.parts[part])), (zero, dtype, part)


@pytest.mark.slow
def test_a_non_finite_step_on_one_rank_leaves_no_trace_on_any():
    on_ranks(2, check_non_finite)


def test_bf16_tells_neighbouring_timesteps_and_positions_special(monkeypatch):
    tokens, forward = [], FlatBlock.forward
    monkeypatch.setattr(FlatBlock, "forward", lambda block, h, c: forward(block, tokens.append(h) or h, c))

    def check(rank):
        problem = Problem(random_model(latent_size=64, depth=1), global_batch=2)
        problem.model.patch_embedding.bias.data.zero_()
        outputs = []

        def loss(network, batch):
            outputs.append(network(torch.zeros(2, 4, 64, 64), torch.tensor([750, 751]), torch.tensor([1, 1])))
            return {"loss": outputs[-1].mean()}

        problem.loss = loss
        problem.engine(rank, AdamW(), zero=2, dtype=BF16, micro_batch=2)
        loss(problem.model, None)
        wrapped, plain = outputs
        assert wrapped.dtype == FP32
        assert relative_error(wrapped, plain) < 0.01
        assert not torch.equal(wrapped[0], wrapped[1])
        # With x = 0 and zero biases the first block sees the position table, rounded once from float32.
        assert torch.equal(tokens[0][0], problem.model.positions.bfloat16())
        assert len(tokens[0][0].unique(dim=0)) == 1024

    on_ranks(1, check)


def check_zero3_frees_blocks(rank):
    problem = Problem(random_model(depth=6), global_batch=4)
    engine = problem.engine(rank, AdamW(), zero=3, dtype=FP32, micro_batch=2)
    gathered, alive, plain_forward = [], [], FlatBlock.forward

    def forward(block, *inputs):
        gc.collect()
        gathered.append(StorageWeakRef(block.flat.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in gathered))
        return plain_forward(block, *inputs)

    FlatBlock.forward = forward
    engine.step(problem.micro_batches(0), RATE)
    assert len(alive) == 6
    assert max(alive) <= 2, alive


def test_zero3_really_frees_the_blocks_it_has_used():
    on_ranks(2, check_zero3_frees_blocks)


def test_a_step_never_reads_a_tensor_on_the_host():
    """On a GPU each such read would wait for the device."""

    def check(rank):
        problem = Problem(random_model(), global_batch=4)
        for zero in (1, 2):
            engine = problem.engine(rank, AdamW(clip_norm=1.0), zero=zero, dtype=BF16, micro_batch=2)
            with pytest.MonkeyPatch.context() as patch:
                for method in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
                    patch.setattr(
                        torch.Tensor, method, lambda *_, name=method: pytest.fail(f"Tensor.{name} was called")
                    )
                numbers = engine.step(problem.micro_batches(0), RATE)
            assert numbers["applied"]

    on_ranks(1, check)


def test_the_default_micro_batch_is_the_largest_divisor_that_fits():
    assert [memory.fitting_micro_batch(48, 10, budget) for budget in (1000, 479, 235, 5)] == [48, 24, 16, 1]


def check_parameter_groups(rank):
    """Against torch's AdamW with a group for each, under the loss that calls the blocks twice."""
    model = text_model("R7", "plaid")
    special = dict.fromkeys(model.float32_names(), ParameterGroup(5.0)) | {"schedule.high": ParameterGroup(2.0, 0.3)}
    adamw = AdamW(clip_norm=0.5, ema_ramp=True, groups=special)
    loss = text_loss("plaid", (1, 2, 1, 5, 1), shortcut_warmup=2)
    plain = copy.deepcopy(model)
    weights, start = dict(plain.named_parameters()), copy.deepcopy(model.state_dict())
    own = {name: special.get(name, ParameterGroup()) for name in weights}
    groups = [
        {"params": [w], "lr": RATE * own[n].lr_factor, "weight_decay": own[n].weight_decay} for n, w in weights.items()
    ]
    optimizer, ema = torch.optim.AdamW(groups), copy.deepcopy(start)
    for step in range(1, 5):
        optimizer.zero_grad()
        loss(plain, text_batch(8, step))["loss"].backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()
        ema = {name: weights[name].detach().lerp(ema[name], (1 + step) / (10 + step)) for name in ema}

    for zero, graphs in ((1, True), (2, True), (3, False)):
        with pytest.MonkeyPatch.context() as patch:
            imitation.graphs(patch)
            execution = Execution(zero=zero, micro_batch=2, accumulation=4 // rank.count, cuda_graphs=graphs)
            engine = Engine(model, loss, text_batch(8).split(2)[0], adamw, execution, rank)
        for step in range(1, 5):
            parts = text_batch(8, step).split(8 // rank.count)[rank.index].split(2)
            numbers = engine.step(parts, RATE)
            engine.evaluate(parts)
        assert numbers["grad_norm"].item() == pytest.approx(norm.item(), rel=1e-4)
        state = engine.gather()
        for part, expected in {"raw": weights, "ema": ema}.items() if rank.is_leader else ():
            for name in (*special, "head.out.weight", "blocks.0.mlp.up.weight"):
                change = state.parts[part][name] - start[name]
                assert relative_error(change, expected[name] - start[name]) < 5e-3, (zero, part, name)


@pytest.mark.parametrize("ranks", [1, 2])
def test_parameter_groups_have_their_own_rates_and_share_the_norm_and_the_emas_ramp(ranks):
    on_ranks(ranks, check_parameter_groups)


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
@pytest.mark.slow
def test_text_gradients_in_bf16_compiled_or_not_are_near_plain_float32_and_need_no_host(formulation):
    def check(rank):
        model, batch = text_model("R7", formulation, vocabulary=70), text_batch(16)
        loss = text_loss(formulation)
        named = dict(model.named_parameters())
        expected = dict(zip(named, torch.autograd.grad(loss(model, batch)["loss"], list(named.values())), strict=True))
        adamw = AdamW(betas=(0.0, 0.999), groups=dict.fromkeys(model.float32_names(), ParameterGroup()))
        for compile in (False, True):
            torch.compiler.reset()
            model.set_execution(Execution(compile=compile))
            engine = Engine(
                model,
                loss,
                batch.split(8)[0],
                adamw,
                Execution(precision="bf16", micro_batch=8, accumulation=2, compile=compile),
                rank,
            )
            engine.step(batch.split(8), 0.0)  # this one compiles the update
            with pytest.MonkeyPatch.context() as patch:
                for method in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
                    patch.setattr(torch.Tensor, method, lambda *_, name=method: pytest.fail(f"{name} was called"))
                engine.step(batch.split(8), 0.0)
            assert relative_error(joined(engine.gather().parts["exp_avg"]), joined(expected)) < 0.03

    on_ranks(1, check)


@pytest.mark.parametrize("zero", [1, 2])
@pytest.mark.parametrize("second_call", ["always", "only after the capture", "on other rows"])
def test_a_loss_may_call_a_graphed_model_twice(monkeypatch, zero, second_call):
    imitation.graphs(monkeypatch)
    problem = Problem(random_model(), global_batch=2)
    once, calls = problem.loss, itertools.count()

    def twice(network, batch):
        rows, is_capturing = batch[0], next(calls) == 0
        if is_capturing and second_call != "always":
            return once(network, batch)
        first = once(network, (rows[:1] if second_call == "on other rows" else rows, 1.0))
        return {"loss": first["loss"] + once(network, (rows + 7, 1.0))["loss"]}

    def check(rank):
        assert problem.gradient_error(rank, zero=zero, dtype=FP32, micro_batch=2, cuda_graphs=True) < 1e-5

    problem.loss = twice
    on_ranks(1, check)


@pytest.mark.parametrize("zero", STAGES)
def test_each_block_trains_as_itself(monkeypatch, zero):
    imitation.graphs(monkeypatch)
    model = random_model()
    model.blocks[1].attention.heads = 6
    model.blocks[2] = random_model(swiglu=True, qk_norm=True).blocks[0]

    def check(rank):
        execution = {"zero": zero, "micro_batch": 2, "cuda_graphs": zero < 3}
        assert Problem(model, global_batch=4).gradient_error(rank, dtype=FP32, **execution) < 1e-5

    on_ranks(1, check)


class Gated(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.gate = mlp, torch.nn.Linear(36, 1)

    def forward(self, x):
        gate = self.gate(x).sigmoid()
        self.penalty = gate.square().mean()
        return (gate if self.training else 0.5) * self.mlp(x)


def check_unusual_models(rank):
    """Blocks that differ, a frozen layer, and a loss that calls the model twice and looks into blocks."""
    model = random_model()
    model.blocks[2] = random_model(swiglu=True, qk_norm=True).blocks[0]
    model.blocks[0].mlp.up.requires_grad_(False)
    model.head.out.bias.requires_grad_(False)
    model.blocks[1].mlp = Gated(model.blocks[1].mlp)
    problem = Problem(model, global_batch=8)
    once = problem.loss

    def twice(network, batch):
        with network.outputs_of(1) as outputs:
            total = once(network, batch)["loss"] + once(network, (batch[0] + 7, 1.0))["loss"]
        total = total + sum(module.penalty for module in network.modules() if isinstance(module, Gated))
        with torch.no_grad(), network.outputs_of(1) as teacher:
            once(network.eval(), batch)
        network.train()
        total = total + (outputs[0] - teacher[0]).square().mean()
        return {"loss": total + (outputs[0] - outputs[1]).square().mean()}

    problem.loss = twice
    for zero, checkpointing in itertools.product(STAGES, (False, True)):
        execution = {"zero": zero, "micro_batch": 2, "activation_checkpointing": checkpointing}
        assert problem.gradient_error(rank, dtype=FP32, **execution) < 1e-5, execution


@pytest.mark.parametrize("ranks", [1, 2])
def test_unusual_models_and_losses_get_the_plain_gradient_with_and_without_checkpointing(ranks):
    on_ranks(ranks, check_unusual_models)


def test_a_tied_parameter_is_refused_and_not_trained_wrongly():
    tied = random_model()
    tied.blocks[1].mlp = tied.blocks[0].mlp

    def check(rank):
        with pytest.raises(UserError, match=r"blocks\.1\.mlp\.up\.weight is tied"):
            Problem(tied, global_batch=2).engine(rank, AdamW(), zero=2, dtype=FP32, micro_batch=2)

    on_ranks(1, check)


def check_deepspeeds_timeout(rank):
    """Rank 1 stays away from a step, whose first collective is DeepSpeed's own."""
    problem = Problem(random_model(), global_batch=4)
    engine = problem.engine(replace(rank, timeout=timedelta(seconds=5)), AdamW(), zero=2, dtype=FP32, micro_batch=2)
    if rank.is_leader:
        with pytest.raises(RuntimeError, match=r"5000 ?ms"):
            engine.step(problem.micro_batches(0), RATE)
    dist.barrier()


@pytest.mark.slow
def test_deepspeeds_collectives_wait_as_long_as_ours():
    on_ranks(2, check_deepspeeds_timeout)


def check_nothing_is_built(rank):
    import deepspeed

    Problem(random_model(), global_batch=4).engine(rank, AdamW(), zero=2, dtype=FP32, micro_batch=2)
    assert deepspeed.comm.comm.cdb.shm_comm_op is None
    assert "__compatible_ops__" not in vars(deepspeed.ops)  # reading it would run a compiler for each op


def test_deepspeed_neither_probes_nor_builds_its_ops():
    on_ranks(2, check_nothing_is_built)
