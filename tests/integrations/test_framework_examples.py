import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from autopilot import journal
from autopilot.journal.verify import replay

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example as a script, checks its journal, and returns the figure that it prints."""

    def run(name, *arguments):
        Path("policies.yaml").write_text("{tracker: none, report: false}")
        monkeypatch.setattr(sys, "argv", [name, "--config", "policies.yaml", *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        (folder,) = (path for path in Path("autopilot-runs").iterdir() if path.is_dir())
        result = replay(journal.read(folder))
        assert (result.verified, result.decisions) == (True, [])
        return float(re.search(r"^Validation \w+: ([\d.]+)", capsys.readouterr().out, re.M)[1])

    return run


@pytest.mark.parametrize("name", ["lightning_classifier.py", "accelerate_loop.py"])
def test_the_classifiers_learn(run_example, name):
    assert run_example(name, "--epochs", "3") > 88


def test_fine_tuning_learns_with_a_tiny_model_in_place_of_the_download(run_example):
    words = {word: i for i, word in enumerate(["?", "the", "a", "is", "of"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=5, n_positions=64, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    assert run_example("finetune_trainer.py", "--model", "tiny", "--steps", "20") < 1.3  # from 1.6
