"""Runs prefetches on a stream of their own, so that their copies overlap the caller's work."""

from collections.abc import Callable, Sequence
from typing import Any


class Prefetcher:
    def __init__(self, device: str) -> None:
        self._device = device
        self._stream: Any = None
        self._ids: Sequence[Any] = ()

    def run(self, ids: Sequence[Any], prefetch: Callable[[int], None]) -> None:
        """Calls `prefetch` with a stream that can read the `ids`, which the caller may drop.

        Follow it with an empty call on the current stream, which then waits for all but the copies.
        Any other call would wait by itself, but a graph's replay would not.
        """
        prefetch(0 if self._device == "cpu" else self._stream_for(ids))
        # The table knows the prefetched batch by its address, which another must not get meanwhile.
        self._ids = ids

    def _stream_for(self, ids: Sequence[Any]) -> int:
        import torch

        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a prefetch cannot be captured in a CUDA graph")
            if self._stream is None:
                self._stream = torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
        for tensor in ids:
            tensor.record_stream(self._stream)
        return int(self._stream.cuda_stream)
