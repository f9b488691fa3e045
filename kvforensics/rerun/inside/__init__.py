"""What a rerun does inside SGLang's processes: it stands in for the GPU, the model, the clients and the clock.
May import: SGLang and torch, the recorder, and of `rerun` the scenario alone."""
