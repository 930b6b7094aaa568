"""Real encoders, built on the spot. This is the only file that imports sentence-transformers, which is slow."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch

from lerobot_like import InputError, load_policy
from lerobot_like.policies.language import encoder
from lerobot_like.policies.language.cache import EmbeddingCache
from tests.helpers import REPOSITORY, refusal, toy_flags, train_toy
from tests.language.material import write_encoder, write_tasks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def own_bert(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "encoder")


def test_the_example_does_each_task_in_any_wording(bert, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["two_tasks.py", f"--encoder={bert}", "--steps=40"])
    names = runpy.run_path(str(REPOSITORY / "examples/two_tasks.py"))
    assert names["positions"][:, 0] == pytest.approx([-1, 1, -1, 1], abs=0.3)
    assert "please head right: ends at x = +" in capsys.readouterr().out


def test_embeddings_are_the_librarys_and_each_is_computed_once(bert, cache, monkeypatch):
    from sentence_transformers import SentenceTransformer

    sentences = ["move left", "slide to the right side wall", "go up", "move left"]
    language, generator_state = encoder.pin_encoder(str(bert)), torch.get_rng_state()
    together = encoder.embed(sentences, language)
    assert torch.equal(generator_state, torch.get_rng_state())
    np.testing.assert_allclose(together, SentenceTransformer(str(bert), device="cpu").encode(sentences), atol=1e-6)
    shutil.rmtree(cache)
    assert np.array_equal(together, np.concatenate([encoder.embed([each], language) for each in sentences]))
    monkeypatch.setattr(encoder, "_load", None)
    assert np.array_equal(together, encoder.embed(sentences, language))


def test_a_damaged_cache_only_costs_time(bert, cache, capsys):
    language = encoder.pin_encoder(str(bert))
    expected = encoder.embed(["go up"], language)
    EmbeddingCache(language.digest)._path.write_text("no database" * 20)
    assert np.array_equal(encoder.embed(["go up"], language), expected)
    assert "sentences are not cached" in capsys.readouterr().err


def test_a_new_wording_needs_the_same_revision(own_bert, two_tasks, tmp_path, cache):
    run = train_toy(two_tasks, tmp_path / "run", f"--policy.language_encoder={own_bert}", "--steps=1")
    known = load_policy(run).known_tasks
    encoder._load.cache_clear()
    copy = own_bert.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=f"not trained on 'go up'.*{own_bert} is neither a folder"):
        known.embed("go up")
    write_encoder(own_bert, seed=1)
    with pytest.raises(InputError, match="not the revision that the policy was trained with"):
        known.embed("go up")
    assert encoder.embed(["go up"], known.language, str(copy)).shape == (1, 16)


def test_sentences_that_the_encoder_cannot_tell_apart_warn(bert, tmp_path, capsys):
    data = write_tasks(tmp_path / "data", [["ouvre"] * 4, ["ferme"] * 4])
    train_toy(data, tmp_path / "run", f"--policy.language_encoder={bert}", "--steps=1")
    assert "gives 'ouvre', 'ferme' the same embedding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", {"type": "own.Module"}, "names the class own.Module"),
        ("modules.json", {"type": "sentence_transformers.models.Router"}, "names the class"),
        ("modules.json", {"path": "../other"}, "names the folder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Module"}}, "config.json sets auto_map"),
        ("config.json", {"_attn_implementation_internal": "own/kernel"}, "sets _attn_implementation_internal"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Module", None]}}, "sets auto_map"),
        ("1_Pooling/config.json", {"activation_function": "own.Module"}, "sets activation_function"),
        ("config.json", {"model_type": "unheard-of"}, "cannot load the language encoder"),
    ],
)
def test_an_encoders_own_code_is_never_run(own_bert, two_tasks, tmp_path, capsys, monkeypatch, file, change, message):
    (own_bert / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Module: ...")
    monkeypatch.syspath_prepend(own_bert)
    content = json.loads((own_bert / file).read_text())
    (content[0] if isinstance(content, list) else content).update(change)
    (own_bert / file).write_text(json.dumps(content))
    flags = toy_flags(two_tasks, tmp_path / "run", f"--policy.language_encoder={own_bert}")
    assert message in refusal(capsys, "train", *flags)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "run").exists()


def test_an_encoder_that_is_missing_or_pickled_is_refused(own_bert, two_tasks, tmp_path, capsys, monkeypatch):
    def refusal_of(name):
        return refusal(capsys, "train", *toy_flags(two_tasks, tmp_path / "run", f"--policy.language_encoder={name}"))

    assert "neither a folder nor a hub id" in refusal_of(tmp_path / "absent")
    assert "is not a language encoder" in refusal_of(two_tasks)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "the language encoder no/such does not exist here" in refusal_of("no/such")
    (own_bert / "model.safetensors").rename(own_bert / "pytorch_model.bin")
    assert "a pickle such as pytorch_model.bin is never loaded" in refusal_of(own_bert)
