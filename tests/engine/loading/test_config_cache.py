"""A remembered config against transformers' own, and the cache's files against damage."""

import copy
import inspect

import pytest
import transformers

from tailrace.engine.loading import config_cache
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.config_cache import CachedConfig
from tests.support.checkpoints import KINDS, tiny_config

FIELDS = {"hidden_size": 96, "num_attention_heads": 4, "dtype": "float16"}


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    folder = tmp_path / "assets"
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(folder))
    return folder


@pytest.fixture
def built(monkeypatch):
    """Gains the type of each config that transformers builds."""
    types, for_model = [], transformers.AutoConfig.for_model

    def noting(model_type, **fields):
        types.append(model_type)
        return for_model(model_type, **fields)

    monkeypatch.setattr(transformers.AutoConfig, "for_model", noting)
    return types


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def llama(**changes):
    return CachedConfig("llama", FIELDS | changes, use_cache=True)


def outcome(config, name):
    try:
        value = getattr(config, name)
    except Exception as error:
        return type(error)
    return type(value), value


@pytest.mark.parametrize("kind", KINDS)
def test_a_remembered_config_has_what_transformers_own_has(kind):
    fields = tiny_config(kind).to_diff_dict()
    model_type = fields.pop("model_type")
    expected = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    _, remembered = (CachedConfig(model_type, fields, use_cache=True) for _ in range(2))
    for name in {*dir(expected), *expected.attribute_map, "no_such_field"} - {"per_layer_config"}:
        if name[0] != "_" and not inspect.isroutine(getattr(type(expected), name, None)):
            assert outcome(remembered, name) == outcome(expected, name), name


def test_a_second_start_builds_no_config(tiny, built):
    folder = str(tiny())
    built.clear()
    first, second = Checkpoint(folder), Checkpoint(folder)
    assert built == ["llama"]
    assert (second.spec.hidden, second.dtype) == (first.spec.hidden, first.dtype)


def test_a_copy_is_transformers_own_config():
    _, remembered = llama(), llama()
    assert copy.deepcopy(remembered) == transformers.LlamaConfig(**FIELDS)


def test_other_fields_or_another_transformers_are_read_anew(built, monkeypatch):
    assert [llama().head_dim, llama(hidden_size=64).head_dim] == [24, 16]
    monkeypatch.setattr(config_cache.transformers, "__version__", "99.0")
    llama()
    assert len(built) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda text: text.replace("96", "97"), lambda text: text[:200], lambda _: ""],
    ids=["changed", "cut short", "empty"],
)
def test_a_damaged_file_is_replaced(assets, built, damage):
    llama()
    [path] = files_in(assets)
    path.write_text(damage(path.read_text()))
    assert [llama().hidden_size, llama().hidden_size] == [96, 96]
    assert len(built) == 2


def test_the_cache_is_bounded_and_configs_that_share_a_file_stay_apart(assets):
    sizes = list(range(1, 300))
    assert [llama(vocab_size=size).vocab_size for size in sizes] == sizes
    assert len(files_in(assets)) <= 256


def test_a_cache_that_cannot_be_written_is_done_without(assets):
    assets.write_text("not a folder")
    assert llama().head_dim == 24


def test_a_package_leaves_the_cache_alone(tiny, packed, assets, built):
    package = str(packed(tiny()))
    Checkpoint(str(tiny()))
    built.clear()
    with Checkpoint(package):
        assert built == ["llama"]
