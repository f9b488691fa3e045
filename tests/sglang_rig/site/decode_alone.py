"""An SGLang plugin after which a decode server gets its prompts from nobody, and caches them as if they were real.

SGLang's own fake transfer stands in for NIXL. Left as it is, it would keep every prompt out of the tree.
"""


def install():
    from sglang.srt.disaggregation import fake, nixl
    from sglang.srt.managers.schedule_batch import Req

    nixl.NixlKVManager, nixl.NixlKVReceiver = fake.FakeKVManager, fake.FakeKVReceiver
    make_request = Req.__init__

    def make_cacheable_request(req, *arguments, **named):
        make_request(req, *arguments, **named)
        req.skip_radix_cache_insert = False

    Req.__init__ = make_cacheable_request
