"""Choosing a GGUF file by its tag, in a folder or on a hub on loopback, and from the cache."""

import contextlib

import pytest
from huggingface_hub import constants, hf_api

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.gguf.names import choose
from tests.support.gguf_files import save_llama
from tests.support.hubs import REVISION, files_of, hub_of

NAME = "someone/tiny-GGUF"
PUBLISHED = [
    *("README.md", "config.json", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf"),
    *("m-BF16.gguf", "m-F16.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
    *("m-UD-Q4_K_XL.gguf", "m_q4_0-it.GGUF", "m.i1-IQ4_XS-imatrix.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf", "m-q5_0.gguf"),
    *("big-Q6_K.gguf", "small-Q6_K.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q4_0", "m_q4_0-it.GGUF"),
        ("IQ4_XS", "m.i1-IQ4_XS-imatrix.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
        ("small-Q6_K", "small-Q6_K.gguf"),
        ("big-Q6_K.gguf", "big-Q6_K.gguf"),
        ("m-q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    ],
)
def test_a_tag_matches_a_whole_word_of_a_models_name(tag, file):
    assert choose(PUBLISHED, tag, NAME) == file


@pytest.mark.parametrize(
    ("tag", "problem", "count"),
    [(None, "has 12 GGUF models;", 12), ("Q4", "has no GGUF", 12), ("Q6_K", "has 2 GGUF", 2)],
)
def test_without_one_match_the_tags_that_would_work_are_listed(tag, problem, count):
    with pytest.raises(StartupError, match=f"{problem}.* as in {NAME}:") as raised:
        choose(PUBLISHED, tag, NAME)
    tags = str(raised.value).partition(", from ")[2].split(", ")
    assert len({choose(PUBLISHED, listed, NAME) for listed in tags}) == count


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A whole Q8_0 file, a Q4_0 one in two parts in a subfolder, and files that are no models."""
    folder = tmp_path_factory.mktemp("gguf")
    save_llama(folder / "tiny[1]-Q8_0.gguf")
    save_llama(folder / "Q4_0/tiny-Q4_0.gguf", "Q4_0", split_max_tensors=11)
    for name in ("config.json", "mmproj-Q8_0.gguf"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Starts a hub with these files, or those of `folder`. Its client has an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setenv("NO_PROXY", "*")

    @contextlib.contextmanager
    def start(files=None, **options):
        with hub_of(NAME, files or files_of(folder), **options) as (address, fetched):
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "ENDPOINT", address)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(hf_api.api, "endpoint", address)
            yield fetched

    return start


@pytest.fixture
def single(folder):
    return {"tiny.gguf": (folder / "tiny[1]-Q8_0.gguf").read_bytes(), "config.json": b"{}"}


def kind_of(model, **options):
    quantized = Checkpoint(str(model), **options).tensors().quantized
    return quantized and quantized.name


def test_a_folder_takes_a_tag_unless_it_has_one_model(folder):
    assert [kind_of(f"{folder}:q8_0"), kind_of(f"{folder}:Q4_0")] == ["Q8_0", "Q4_0"]
    assert kind_of(folder / "Q4_0") == "Q4_0"
    with pytest.raises(StartupError, match=r"has 2 GGUF models.*from Q4_0, Q8_0$"):
        kind_of(folder)


@pytest.mark.parametrize("name", ["MODEL.GGUF", "sha256-0123", "at 10:30.gguf"])
def test_a_file_is_known_by_its_content(single, tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(single["tiny.gguf"])
    monkeypatch.setenv("HOME", str(tmp_path))
    assert kind_of(f"~/{name}") == "Q8_0"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("absent.gguf", {}, "absent.gguf is not a file"),
        ("config.json", {}, "is a file, but not a GGUF file"),
        ("tiny[1]-Q8_0.gguf:Q8_0", {}, "drop the tag"),
        ("tiny[1]-Q8_0.gguf", {"revision": "v1"}, "is a file; drop the flag"),
        ("tiny[1]-Q8_0.gguf", {"digest": "0" * 64}, "--package-digest pins a package"),
    ],
)
def test_a_path_is_refused_with_what_does_not_fit_it(folder, name, options, cause):
    with pytest.raises(StartupError, match=cause):
        kind_of(folder / name, **options)


def test_only_the_tagged_file_or_its_parts_are_fetched(hub):
    with hub() as fetched:
        assert Checkpoint(f"{NAME}:q8_0").commit == REVISION
        assert fetched == ["tiny[1]-Q8_0.gguf"]
        assert kind_of(f"{NAME}:Q4_0") == "Q4_0"
        assert sorted(fetched[1:]) == [f"Q4_0/tiny-Q4_0-0000{n}-of-00002.gguf" for n in (1, 2)]


def test_a_choice_that_cannot_work_is_refused_before_any_download(hub, single):
    files = single | {"m-UD-IQ2_M.gguf": b"", "m-Q6_K-00002-of-00002.gguf": b""}
    causes = {
        "": "has 3 GGUF models",
        ":Q5_K_M": "no GGUF models that match 'Q5_K_M'.*tiny.gguf",
        ":IQ2_M": "is UD-IQ2_M, which is not served",
        ":Q6_K": "its part m-Q6_K-00001-of-00002.gguf is missing",
    }
    with hub(files) as fetched:
        for tag, cause in causes.items():
            with pytest.raises(StartupError, match=cause):
                kind_of(NAME + tag)
    assert not fetched


def test_one_gguf_model_needs_no_tag_even_offline(hub, single):
    with hub(single) as fetched:
        assert kind_of(NAME) == "Q8_0"
    assert (fetched, kind_of(NAME)) == (["tiny.gguf"], "Q8_0")


def test_safetensors_are_served_unless_there_is_a_tag(hub, single, tiny):
    with hub(single | files_of(tiny())):
        assert kind_of(f"{NAME}:tiny.gguf") == "Q8_0"
    with pytest.raises(StartupError, match=f"out of reach.*as in {NAME}:tiny.gguf"):
        kind_of(NAME)
    with hub(single | files_of(tiny())):
        assert kind_of(NAME) is None
    assert [kind_of(NAME), kind_of(f"{NAME}:tiny.gguf")] == [None, "Q8_0"]


@pytest.mark.parametrize("offline", [False, True], ids=["no network", "HF_HUB_OFFLINE"])
def test_a_tag_that_was_served_starts_from_the_cache(hub, monkeypatch, tmp_path, offline):
    with hub():
        location = Checkpoint(f"{NAME}:Q4_0").location
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert Checkpoint(f"{NAME}:q4_0").location == location
    why = "HF_HUB_OFFLINE" if offline else "out of reach"
    with pytest.raises(StartupError, match=f"{why}.*of the cached files.*from Q4_0$"):
        kind_of(f"{NAME}:Q8_0")
    location.unlink()
    with pytest.raises(StartupError, match=f"the cache lacks Q4_0/{location.name}"):
        kind_of(f"{NAME}:Q4_0")


def test_a_revision_chooses_the_commit_even_offline(hub, single):
    with hub(tags={"v1": single}):
        tagged = Checkpoint(f"{NAME}:tiny.gguf", revision="v1")
        assert tagged.commit != REVISION
        with pytest.raises(StartupError, match="has no branch, tag or commit 'v2'"):
            kind_of(f"{NAME}:Q8_0", revision="v2")
    for revision in ("v1", tagged.commit):
        assert Checkpoint(f"{NAME}:tiny.gguf", revision=revision).location == tagged.location


def test_a_newer_commit_without_the_file_gives_way_to_the_one_served(hub, folder, tmp_path, caplog):
    with hub(tags={"v1": files_of(folder)}):
        kind_of(f"{NAME}:Q8_0")
        newer = Checkpoint(f"{NAME}:Q4_0", revision="v1").commit
    (tmp_path / "cache/models--someone--tiny-GGUF/refs/main").write_text(newer)
    assert Checkpoint(f"{NAME}:Q8_0").commit == REVISION
    assert f"using commit {REVISION}" in caplog.text


def test_a_gated_model_says_to_accept_the_licence(hub):
    with hub(gated=True), pytest.raises(StartupError, match="accept its licence"):
        kind_of(f"{NAME}:Q8_0")
