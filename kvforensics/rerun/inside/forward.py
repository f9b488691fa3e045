"""Stands in for the forward pass: it gives each request the tokens that the scenario has for it, and stops it there."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from ..scenario import FILLER, Request, cut, spelt_out
from .parts import part


class Forward:
    def __init__(self, is_over: Callable[[], bool], before_each: Callable[[], None]) -> None:
        self.requests: dict[str, Request] = {}  # by id, the latest that has arrived
        self._ends_of_steps: dict[str, list[int]] = {}  # with speculation, the length of its output after each
        self._is_over, self._before_each = is_over, before_each
        self._result = part("managers.utils.GenerationBatchResult")
        self._logits = part("layers.logits_processor.LogitsProcessorOutput")
        self._proxy = part("model_executor.forward_batch_info.PPProxyTensors")
        self._stopped = sys.modules[part("managers.schedule_batch.Req").__module__].FINISH_MATCHED_TOKEN

    def expect(self, request: Request) -> None:
        self.requests[request.rid] = request
        self._ends_of_steps[request.rid] = list(accumulate(request.accepted))

    def attach(self, speculates: bool) -> None:
        request = part("managers.schedule_batch.Req")
        request._check_token_based_finish = lambda req, _: self._stops(req)
        request._check_vocab_boundary_finish = lambda *_: False  # the model has fewer tokens than the scenario
        if limit := getattr(request, "_compute_max_prefix_len", None):
            request._compute_max_prefix_len = lambda req, length: self._cacheable(req, limit(req, length))
        worker = part("managers.tp_worker.TpModelWorker")
        worker.forward_batch_generation = lambda owner, batch, *_, **__: self._run(owner, batch)
        if speculates:
            worker = part("speculative.ngram_worker.NGRAMWorker")
            worker.forward_batch_generation = lambda owner, batch, on_publish=None, **_: self._verify(
                owner, batch, on_publish
            )

    def _cacheable(self, req: Any, length: int) -> int:
        """No logprobs are computed here, so the request asks for none. It only takes as little from the cache."""
        start = getattr(self.requests.get(req.rid), "logprobs_from", None)
        is_ignored = getattr(req.session, "streaming", False)  # by SGLang
        return length if start is None or is_ignored else min(length, max(start, 0))

    def _stops(self, req: Any) -> bool:
        generated = len(req.output_ids)
        stop = generated if self._is_over() else getattr(self.requests.get(req.rid), "stop", None)
        if stop is None or generated < stop:
            return False
        req.finished_len = stop
        req.finished_reason = self._stopped(matched=req.output_ids[stop - 1])
        return True

    def _tokens(self, req: Any, start: int, wanted: int) -> list[int]:
        known = self.requests[req.rid].output if req.rid in self.requests and start >= 0 else ()
        tokens = spelt_out(cut(known, start, start + wanted))
        return tokens + [FILLER] * (wanted - len(tokens))

    def _next_tokens(self, batch: Any) -> torch.Tensor:
        """Under overlap a request's output lags behind, so its place is told by the batch's lengths."""
        lengths = zip(batch.reqs, batch.seq_lens.tolist(), strict=True)
        tokens = [self._tokens(req, length - len(req.origin_input_ids), 1)[0] for req, length in lengths]
        return torch.tensor(tokens, dtype=torch.int64, device=batch.seq_lens.device)

    def _run(self, worker: Any, batch: Any) -> Any:
        self._before_each()
        if not worker.pp_group.is_last_rank:
            return self._result(pp_hidden_states_proxy_tensors=self._proxy({"hidden_states": torch.zeros(2)}))
        return self._result(logits_output=self._logits(next_token_logits=None), next_token_ids=self._next_tokens(batch))

    def _verify(self, worker: Any, batch: Any, on_publish: Callable[[torch.Tensor], None] | None) -> Any:
        """As SGLang's n-gram worker answers: each request has a row of `width` tokens, of which some are accepted."""
        self._before_each()
        width, is_a_step = worker.draft_token_num, batch.forward_mode.is_decode()
        lengths = zip(batch.reqs, batch.seq_lens.tolist(), strict=True)
        starts = [(req, length - len(req.origin_input_ids) + is_a_step) for req, length in lengths]
        accepted = [min(self._accepted(req, start), width) if is_a_step else 1 for req, start in starts]
        like = {"dtype": torch.int32, "device": batch.seq_lens.device}
        rows = torch.tensor([self._tokens(req, start, width) for req, start in starts], **like)
        accept_lens = torch.tensor(accepted, **like)
        new_lengths = batch.seq_lens + accept_lens if is_a_step else batch.seq_lens.clone()
        if on_publish:
            on_publish(new_lengths)
        drafts = part("speculative.ngram_info.NgramVerifyInput")(
            draft_token_num=width, new_seq_lens=new_lengths, accept_tokens=rows.flatten(), accept_lens=accept_lens
        )
        return self._result(
            logits_output=self._logits(next_token_logits=None),
            next_token_ids=rows.flatten() if is_a_step else rows[:, 0].long(),
            accept_lens=accept_lens,
            new_seq_lens=new_lengths,
            next_draft_input=drafts,
            speculative_num_draft_tokens=width,
        )

    def _accepted(self, req: Any, generated: int) -> int:
        ends = self._ends_of_steps.get(req.rid, [])
        step = bisect_right(ends, generated)
        return ends[step] - generated if step < len(ends) else 1
