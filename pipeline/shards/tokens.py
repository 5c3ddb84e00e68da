"""Token shards. Each `KEY.tokens.npy` concatenates many whole documents, each between BOS and EOS.

The index has one row per block of 4,096 tokens, so that a crop can be read and verified without the whole array. A
block's label is the number of documents that begin in it.
"""

from typing import Literal

import numpy as np

from infra.storage.files import Location
from pipeline.shards.format import Example, ShardManifest, to_npy
from pipeline.shards.reader import ShardReader

BLOCK_TOKENS = 4096
Packing = Literal["crops", "wrapped"]


def to_example(key: str, tokens: np.ndarray, document_starts: np.ndarray) -> Example:
    payload, size = to_npy(tokens), BLOCK_TOKENS * tokens.itemsize
    offsets = range(len(payload) - tokens.nbytes, len(payload), size)
    beginnings = np.bincount(document_starts // BLOCK_TOKENS, minlength=len(offsets)).tolist()
    blocks = [(at, min(size, len(payload) - at), count) for at, count in zip(offsets, beginnings, strict=True)]
    return Example(key, None, payload, blocks=blocks, tokens=len(tokens))


class Sequences:
    """Fixed-length sequences from the concatenated documents of the training or validation shards.

    `crops` are slices of the token stream as stored. `wrapped` sequences, as in LangFlow and MDLM, are slices of length
    - 2 tokens from the stream without its BOS tokens, and then get a BOS in front and an EOS at the end.
    """

    def __init__(
        self, folder: Location, manifest: ShardManifest, length: int, packing: Packing, *, validation: bool
    ) -> None:
        self.reader, settings = ShardReader(folder, manifest, manifest.split(validation)), manifest.settings
        self._dtype, self._bos, self._eos = np.dtype(settings["dtype"]), settings["bos"], settings["eos"]
        self._wrapped = packing == "wrapped"
        self.stride = length - 2 * self._wrapped
        sizes = self.reader.sizes.astype(np.int64) // self._dtype.itemsize - self._wrapped * self.reader.labels
        self._bounds = np.concatenate([[0], np.cumsum(sizes)])
        self.tokens = int(self._bounds[-1])

    def __len__(self) -> int:
        """Return the number of non-overlapping sequences."""
        return self.tokens // self.stride

    def spread(self, count: int) -> np.ndarray:
        """Return the offsets of `count` evenly spaced sequences. Some repeat if the stream has fewer than that."""
        return np.arange(count) * len(self) // count * self.stride

    def at(self, offsets: np.ndarray) -> np.ndarray:
        """Return the sequences at these token offsets, as int64 of shape (len(offsets), length)."""
        firsts, lasts = (np.searchsorted(self._bounds, offsets + shift, "right") - 1 for shift in (0, self.stride - 1))
        wanted = np.unique(
            np.concatenate([np.arange(first, last + 1) for first, last in zip(firsts, lasts, strict=True)])
        )
        blocks = dict(zip(wanted.tolist(), map(self._unpack, wanted, self.reader.payloads(wanted)), strict=True))
        rows = np.empty((len(offsets), self.stride), np.int64)
        for row, offset, first, last in zip(rows, offsets, firsts, lasts, strict=True):
            joined = np.concatenate([blocks[block] for block in range(first, last + 1)])
            row[:] = joined[offset - self._bounds[first] :][: self.stride]
        if self._wrapped:
            return np.pad(rows, ((0, 0), (1, 1)), constant_values=((0, 0), (self._bos, self._eos)))
        return rows

    def _unpack(self, block: int, payload: bytes) -> np.ndarray:
        tokens = np.frombuffer(payload, self._dtype)
        if not self._wrapped:
            return tokens
        # BOS and EOS may share an id. It is BOS if text follows it; at the end of a block, the label decides.
        is_marker = tokens == self._bos
        beginnings = np.flatnonzero(is_marker & ~np.append(is_marker[1:], False))
        return np.delete(tokens, beginnings[: self.reader.labels[block]])
