import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import dspark
from dspark._training import job


@pytest.fixture(scope="session")
def model(tiny, tmp_path_factory):
    """A tiny target with a tokenizer, whose text is predictable enough to learn."""
    folder, made = tmp_path_factory.mktemp("model"), tiny("llama", vocab_size=256, initializer_range=0.05)
    made.model.embed_tokens.weight.data *= 20
    made.lm_head.weight.data *= 25
    made.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def prompts():
    return [f"tell me about number {index}" for index in range(12)]


@pytest.fixture
def train_until(monkeypatch):
    """`dspark.train`, killed after a step."""

    def train(step, model, **options):
        def kill(self, text, *_):
            if text == f"step {step}":
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(job.Job, "_report", kill)
            dspark.train(model, **options)

    return train
