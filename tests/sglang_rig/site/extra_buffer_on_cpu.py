"""An SGLang plugin after which 0.5.14 accepts Mamba's `extra_buffer` strategies with no GPU."""


def install():
    from sglang.srt.server_args import ServerArgs

    ServerArgs._validate_mamba_extra_buffer = lambda *_: None
