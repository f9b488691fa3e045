import torch


class Req:
    def __init__(self, rid, prompt, fault=None):
        self.rid, self.prompt, self.fault = rid, prompt, fault
        self.req_pool_idx = self.mamba_pool_idx = None
        self.finished_reason = self.to_finish = None
        self.output_ids = []

    def reset_for_retract(self):
        self.locations = None


class ScheduleBatch:
    def __init__(self, reqs, scheduler):
        self.reqs, self.tree = reqs, scheduler.tree_cache
        self.allocator, self.rows = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool

    @property
    def seq_lens_cpu(self):
        return torch.tensor([len(req.locations) for req in self.reqs])

    def prepare_for_extend(self):
        self.prefix_lens = [req.prefix_len for req in self.reqs]
        self.extend_lens = [len(req.prompt) - req.prefix_len for req in self.reqs]
        self.rows.alloc(self.reqs)
        if hasattr(self.rows, "mamba_allocator"):  # drawn for the whole batch, and shared out afterwards
            slots = self.rows.mamba_allocator.alloc(len(self.reqs)).split(1)
            for req, slot in zip(self.reqs, slots, strict=True):
                req.mamba_pool_idx = slot
        self._draw(self.extend_lens)

    def prepare_for_decode(self):
        self._draw([1] * len(self.reqs))

    def _draw(self, counts):
        page_size = self.allocator.page_size
        self.tree.evict(sum(counts) + (page_size - 1) * len(counts) - self.allocator.available_size())
        if page_size == 1:
            drawn = self.allocator.alloc(sum(counts))
        else:
            lasts = [int(each.locations[-1]) if len(each.locations) else -1 for each in self.reqs]
            drawn = self.allocator.alloc_extend(lasts, counts)
        if drawn is None:
            raise RuntimeError("out of memory")
        for each, own in zip(self.reqs, drawn.split(counts), strict=True):
            each.locations = torch.cat((each.locations, own))
