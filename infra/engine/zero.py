"""The DeepSpeed engine. This is the only module that imports DeepSpeed."""

import gc
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from infra.engine.exchange import Exchange, interleaved
from infra.engine.flat import Execution, FlatModel
from infra.engine.graphs import BlockGraphs
from infra.engine.optimizer import AdamW, ShardOptimizer
from infra.launch.rank import Rank


class State(NamedTuple):
    """All that training remembers, in host memory, and tied to neither rank count nor ZeRO stage."""

    parts: Mapping[str, Mapping[str, Tensor]]
    """For "raw" and each of AdamW's `state_keys`, tensors by name. Moments that are left out are zero."""
    updates: int


class Engine[Batch]:
    """Trains `model` on every rank of a process group. All methods are collectives.

    `loss(model, micro_batch)` returns named scalars, among them "loss". `example` is any micro-batch of the right
    shape with a finite loss. To resume, give `state`, and a model that holds its raw weights.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Batch], dict[str, Tensor]],
        example: Batch,
        adamw: AdamW,
        execution: Execution,
        rank: Rank,
        state: State | None = None,
    ) -> None:
        self._loss, self._rank, self._compiled = loss, rank, execution.compile
        self._deepspeed = _import_deepspeed(rank)
        self._model = FlatModel(model, adamw.groups, rank.device, rank.count, execution)
        flats = [flat for flat, _, _ in self._model.flats()]
        summed = 1 if execution.zero == 3 else rank.count
        self._optimizer = ShardOptimizer(
            [*(interleaved(flats, rank.count) if execution.zero == 1 else flats)],
            self._model.replicated,
            adamw,
            rank.device,
            execution.compile,
            summed,
        )
        block = max(block.flat.numel() for block in self._model.blocks)
        config = _config(execution, rank.count, block, largest_flat=max(map(torch.numel, flats)))
        # DeepSpeed makes a process group of its own, with the default timeout: under NCCL, ten minutes.
        dist.barrier()
        self._engine, *_ = self._deepspeed.initialize(model=self._model, optimizer=self._optimizer, config=config)
        self._engine.data_parallel_group.set_timeout(rank.timeout)
        self._exchange = Exchange(flats, rank, execution.accumulation) if execution.zero == 1 else None
        if exchange := self._exchange:
            self._engine.enable_backward_allreduce = False
            for each in self._model.blocks:
                each.register_forward_pre_hook(lambda block, _: exchange.wait_for(block.flat))

        # ZeRO links the optimizer's state to parameters only after a step. This one creates it, and compiles.
        self._graphs = BlockGraphs(self._model.blocks)
        self._is_graphed = self._captures_next = execution.cuda_graphs
        self.step([example] * execution.accumulation, learning_rate=0.0)
        weights = dict(model.named_parameters())
        for name, buffer in self._model.buffers_by_name().items():  # That step may have changed them.
            buffer.copy_(model.get_buffer(name))
        self._restore(state or State(dict.fromkeys(("raw", *adamw.averages), weights), updates=0))

    @property
    def module(self) -> Any:
        """The engine's copy of the model. Its buffers are live, but it has weights only while the loss runs."""
        return self._model.unregistered[0].model

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> dict[str, Tensor]:
        """Make one update. Return this rank's mean loss terms, `grad_norm` and `applied`, all still on the device."""
        captures, self._captures_next = self._captures_next, False
        with self._graphs.captured_afterwards() if captures else nullcontext():
            return self._update(micro_batches, learning_rate)

    def change_loss(self, loss: Callable[[Any, Batch], dict[str, Tensor]]) -> None:
        """It may call the blocks with other shapes. The next step then runs without graphs, and captures new ones."""
        self._loss, self._captures_next = loss, self._is_graphed

    def _update(self, micro_batches: Sequence[Batch], learning_rate: float) -> dict[str, Tensor]:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        updates_before = self._optimizer.updates.clone()
        terms = []
        for number, batch in enumerate(micro_batches, start=1):
            terms.append(self._terms(batch))
            if self._exchange:
                self._finish_pass(self._exchange, terms[-1]["loss"], is_last=number == len(micro_batches))
            else:
                self._engine.backward(terms[-1]["loss"])
                self._engine.step()
        for weights in self._model.replicated.values():
            weights.grad = None
        # Only Adam's count knows of every skip: ZeRO-3 skips a non-finite step without calling the optimizer.
        applied = self._optimizer.updates > updates_before
        return _means(terms) | {"grad_norm": self._optimizer.gradient_norm, "applied": applied}

    def _finish_pass(self, exchange: Exchange, loss: Tensor, *, is_last: bool) -> None:
        exchange.is_last_pass = is_last
        self._engine.backward(loss)
        if is_last:
            exchange.finish_gradients()
            self._engine.optimizer.overlapping_partition_gradients_reduce_epilogue()  # It collects this rank's shard.
        stage_1 = self._deepspeed.runtime.zero.stage_1_and_2
        gather, stage_1.all_gather_dp_groups = stage_1.all_gather_dp_groups, exchange.note_update
        try:
            self._engine.step()
        finally:
            stage_1.all_gather_dp_groups = gather

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Return this rank's mean loss terms in eval mode, under the weights as they are."""
        self._engine.eval()
        terms = [self._terms(batch) for batch in micro_batches]
        self._engine.train()
        return _means(terms)

    def _terms(self, batch: Batch) -> dict[str, Tensor]:
        self._graphs.begin_pass()
        if exchange := self._exchange:
            exchange.start_weights()
            exchange.wait_for(*self._model.ends)
        terms = self._engine(lambda model: self._loss(model, batch))
        if exchange:
            exchange.wait_for(*(block.flat for block in self._model.blocks))  # A loss may have skipped some.
        return terms

    def gather(self, wanted: Sequence[str] = ()) -> State:
        """Copy the state, which only the leader receives. One flat parameter at a time is whole on a device."""
        utils = self._deepspeed.utils
        parts: dict[str, dict[str, Tensor]] = {
            part: {} for part in wanted or ("raw", *self._optimizer.adamw.state_keys)
        }
        for flat, layout, prefix in self._model.flats():
            for part, tensors in parts.items():
                whole = (
                    utils.safe_get_full_fp32_param(flat)
                    if part == "raw"
                    else utils.safe_get_full_optimizer_state(flat, part)
                )
                if self._rank.is_leader:
                    tensors.update({prefix + name: view for name, view in layout.split(whole.detach().cpu()).items()})
        for name, own in self._optimizer.replicated.items() if self._rank.is_leader else ():
            for part, tensors in parts.items():
                tensors[name] = own[part].detach().to("cpu", copy=True)
        untrained = self._model.frozen | self._model.buffers_by_name() if self._rank.is_leader else {}
        for part in parts.keys() & {"raw", "ema"}:
            parts[part] |= {name: x.detach().to("cpu", copy=True).contiguous() for name, x in untrained.items()}
        return State(parts, int(self._optimizer.updates))

    def close(self) -> None:
        """Free the device for the next stage. DeepSpeed's hooks would keep the weights and graphs alive for good."""
        self._engine.destroy()
        if self._exchange:
            self._exchange.close()
        del self._engine, self._model, self._optimizer, self._exchange, self._graphs
        if self._compiled:
            torch.compiler.reset()  # or the next model's shapes would count against this one's limit
        gc.collect()
        torch.cuda.empty_cache()

    def _restore(self, state: State) -> None:
        """Fresh runs need this too: ZeRO made its float32 weights from ones that it had already rounded to bf16."""
        utils = self._deepspeed.utils
        for flat, layout, prefix in self._model.flats():
            for part, tensors in state.parts.items():
                whole = layout.join(tensors, prefix)
                if part == "raw":
                    utils.safe_set_full_fp32_param(flat, whole)
                else:
                    utils.safe_set_full_optimizer_state(flat, whole, part)
        for name, own in self._optimizer.replicated.items():
            for part, tensors in state.parts.items():
                own[part].detach().copy_(tensors[name].detach())
        self._optimizer.updates.fill_(state.updates)


def _means(terms: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    if len(terms) == 1:
        return {name: term.detach() for name, term in terms[0].items()}
    return {name: torch.stack([term[name].detach() for term in terms]).mean() for name in terms[0]}


def _config(execution: Execution, ranks: int, block: int, largest_flat: int) -> dict[str, Any]:
    # From stage 2 on, DeepSpeed sends the gradients. A block is a bucket, so nothing has to be concatenated.
    # Overlap makes the host wait once in each backward pass, which a lone rank is spared.
    sends = execution.zero > 1
    zero: dict[str, Any] = {"stage": execution.zero, "reduce_bucket_size": block, "overlap_comm": sends and ranks > 1}
    if execution.zero == 3:
        zero |= {
            "reduce_bucket_size": largest_flat,
            # Hold two blocks at a time; the defaults would keep a billion parameters gathered.
            "stage3_max_live_parameters": 2 * largest_flat,
            "stage3_prefetch_bucket_size": largest_flat,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            "sub_group_size": 2**62,  # the optimizer must see the whole shard in one call
            "memory_efficient_linear": False,  # it replaces F.linear for the whole process; FlatBlock does its job
        }
    else:
        zero["compute_grad_norm"] = False  # DeepSpeed's waits for the device; the optimizer takes its own
        zero["contiguous_gradients"] = sends and ranks * execution.accumulation > 1  # two copies that only a sum needs
        zero["use_multi_rank_bucket_allreduce"] = False  # only its owner needs a gradient
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": execution.micro_batch,
        "gradient_accumulation_steps": execution.accumulation,
        "gradient_clipping": 0.0,  # the default is 1
        "gradient_allreduce_op": "mean" if execution.zero == 3 else "sum",  # the optimizer divides, in its one pass
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": execution.dtype == torch.bfloat16, "check_grad_overflow": False},
        "timers": {"throughput": {"enabled": False}},  # it waits for the device at every step
    }
    # Gradients travel in the model's type, but micro-batches are summed in float32.
    if sends and ranks * execution.accumulation > 1:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def _import_deepspeed(rank: Rank) -> Any:
    os.environ["DS_ACCELERATOR"] = rank.device.type
    os.environ["LOCAL_RANK"] = str(rank.device.index or 0)  # DeepSpeed takes this for the number of the device
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)  # it warns on stdout, about choices made on purpose here
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # as DeepSpeed calls it
    if rank.device.type == "cpu":
        _do_without_shared_memory()
    return deepspeed


def _do_without_shared_memory() -> None:
    """Or a CPU run would first compile C++ for a minute, for an all-reduce that only inference uses."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class Accelerator(CPU_Accelerator):
        def create_op_builder(self, name: str) -> Any:
            return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)

    set_accelerator(Accelerator())
