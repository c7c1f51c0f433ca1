"""Our `Drafter`, as a speculator of vLLM's. It reads vLLM's tensors in place, and never waits for the device."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from dspark._core import Drafter, restart_noise
from dspark._generation.params import SamplingBatch
from dspark._vllm.config import drafter_folder, target_folder


class RustSpeculator(BaseSpeculator):
    """A request's slot is vLLM's index of its state. As many slots again serve dummy runs."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        spec, target = vllm_config.speculative_config, vllm_config.model_config
        self._requests, self._width = vllm_config.scheduler_config.max_num_seqs, spec.num_speculative_tokens
        # Every tensor-parallel rank must draw the same drafts, whatever its process has done before.
        restart_noise()
        self._drafter = Drafter.load(
            drafter_folder(spec),
            target=target_folder(target),
            device=device,
            dtype="float32" if target.dtype == torch.float32 else "auto",
            max_requests=2 * self._requests,
            **(spec.speculator_options or {}),
        )
        self._temperatures = torch.tensor(self._drafter.calibration.temperatures[: self._width], device=device)
        self._slots: dict[str, int] = {}
        self._owners: dict[int, str] = {}
        self._stale: set[int] = set()

        self.enable_adaptive_verification: bool = spec.enable_adaptive_verification
        self.draft_token_confidence_probs = torch.zeros(self._requests, self._width, device=device)
        self.draft_logits = None
        if spec.draft_sample_method == "probabilistic":
            # These are float32, so that vLLM judges each draft by the very distribution that it was drawn from.
            self.draft_logits = DraftLogitsCache(
                self._requests, self._width, target.get_vocab_size(), dtype=torch.float32, fill=0.0, device=device
            )

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Does nothing, since drafting runs outside vLLM's graphs."""

    def capture(self) -> None:
        """Does nothing, since drafting runs outside vLLM's graphs."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        # A preempted request gives up its index unannounced, and comes back through here.
        self.on_requests_finished({new_req_data.req_id, self._owners.get(req_index, new_req_data.req_id)})
        self._slots[new_req_data.req_id], self._owners[req_index] = req_index, new_req_data.req_id

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request in finished_req_ids & self._slots.keys():
            slot = self._slots.pop(request)
            del self._owners[slot]
            self._stale.add(slot)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor],
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        dp_sync_state: Any = None,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **_: Any,
    ) -> Tensor:
        count, rows = input_batch.num_reqs, input_batch.num_tokens
        indices, bounds = input_batch.idx_mapping[:count], input_batch.query_start_loc[: count + 1]
        slots = indices + self._requests if dummy_run else indices
        if self._stale:
            self._drafter.release(sorted(self._stale))
            self._stale.clear()
        self._drafter.extend(
            slots,
            torch.cat([states[:rows] for states in aux_hidden_states], -1),
            bounds.diff() - num_rejected[:count],
            starts=bounds[:-1],
            positions=input_batch.positions[bounds[:-1].clamp(max=rows - 1)],
            tokens=input_batch.input_ids[:rows],
        )
        if dummy_run:
            self._stale.update(range(self._requests, self._requests + count))
        if num_speculative_tokens == 0:
            return torch.zeros(count, self._width, dtype=torch.long, device=indices.device)

        # In the middle of a prompt nothing was sampled, and the drafts are not used.
        anchors = torch.where(num_sampled[:count] > 0, last_sampled.view(-1)[indices], next_prefill_tokens[0, indices])
        params = SamplingBatch(temperature=0)
        if self.draft_logits is not None:
            # vLLM seeds every request, so all tensor-parallel ranks draw the same drafts. It judges by rejection.
            params = SamplingBatch(
                temperature=temperature[indices], seed=seeds[indices] & (2**63 - 1), rule="rejection"
            )
        draft = self._drafter.propose(slots, anchors, params)
        if self.draft_logits is not None:
            # A dummy run builds them too, since vLLM measures its memory by one.
            logits: Any = draft.logits
            if not dummy_run:
                self.draft_logits.values[indices] = logits[:, : self._width]
        if draft.confidence is not None:
            calibrated = (draft.confidence[:, : self._width].logit() / self._temperatures).sigmoid()
            self.draft_token_confidence_probs[:count] = calibrated
        tokens: Tensor = draft.tokens[:, : self._width]
        return tokens
