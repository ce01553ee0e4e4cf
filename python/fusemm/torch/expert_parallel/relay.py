"""Sends chunks of rows to other ranks, and their answers back, while the chunk between is being worked on.

A rank whose work raises goes on sending, zeros, so that no other is left waiting. At the end all ranks learn of it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .meeting import Leg

Message = Sequence[torch.Tensor]  # Matrices with the same rows.
Form = Sequence[tuple[int, torch.dtype]]  # The width and dtype of each.


class _Transfer(NamedTuple):
    """A message on its way."""

    arriving: Message
    works: list[Any]

    def wait(self) -> Message:
        """With NCCL it is the stream that waits, and not the host."""
        for work in self.works:
            work.wait()
        return self.arriving


class Relay:
    """One pass's trip of every chunk, out and back."""

    def __init__(self, legs: Sequence[Leg], group: Any, device: torch.device) -> None:
        self._legs = legs
        self._group = group
        self._device = device
        self._failure: Exception | None = None

    def run(
        self, pack: Callable[[int], Message], work: Callable[[int, Message], Message], out: Form, back: Form
    ) -> list[Message]:
        """Returns the answers to each chunk, a row for each row that was sent.

        Args:
            pack: Makes a chunk's message from its number.
            work: Answers what has arrived of a chunk.
            out: The form of the messages.
            back: That of the answers.
        """

        def send(chunk: int) -> _Transfer:
            leg = self._legs[chunk]
            return self._start(lambda: pack(chunk), out, leg.sent, leg.received)

        def answer(chunk: int, arrived: Message) -> _Transfer:
            leg = self._legs[chunk]
            return self._start(lambda: work(chunk, arrived), back, leg.received, leg.sent)

        coming = [send(0)]
        returning = []
        for chunk in range(len(self._legs)):
            if chunk + 1 < len(self._legs):
                coming.append(send(chunk + 1))
            returning.append(answer(chunk, coming.pop(0).wait()))
        answers = [transfer.wait() for transfer in returning]
        self._raise_if_any_failed()
        return answers

    def _start(self, make: Callable[[], Message], form: Form, sent: list[int], received: list[int]) -> _Transfer:
        # Made first: if the work uses up the memory, there is still somewhere to receive.
        arriving = self._allocate(torch.empty, form, sum(received))
        message = None
        if self._failure is None:
            try:
                message = make()
            except Exception as error:
                self._failure = error
        if message is None:
            message = self._allocate(torch.zeros, form, sum(sent))
        works = [
            dist.all_to_all_single(target, source.contiguous(), received, sent, group=self._group, async_op=True)
            for target, source in zip(arriving, message, strict=True)
        ]
        return _Transfer(arriving, works)

    def _allocate(self, make: Callable[..., torch.Tensor], form: Form, rows: int) -> Message:
        return [make(rows, width, dtype=dtype, device=self._device) for width, dtype in form]

    def _raise_if_any_failed(self) -> None:
        failures = torch.full((1,), self._failure is not None, dtype=torch.int32, device=self._device)
        dist.all_reduce(failures, group=self._group)
        if self._failure is not None:
            raise self._failure
        # On a GPU this is an assertion on the device, which spares the host a second wait.
        torch._assert_async(failures == 0, "another rank failed in expert_parallel_moe; the error there says why")
