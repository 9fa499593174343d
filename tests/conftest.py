import hashlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tailrace.kernels.cpu import sets
from tests.support.requirements import why_missing
from tests.support.shared_folders import SharedFolders

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for variable in [name for name in os.environ if name.startswith(("TAILRACE_", "OTEL_"))]:
    del os.environ[variable]
ON_GPU = os.environ.setdefault("TRITON_INTERPRET", "1") == "0"
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "tailrace/triton"))
# The xdist workers divide the cores. This must precede the import of torch, which this file leaves
# to its functions so that xdist's controller never pays for it.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))

if importlib.util.find_spec("hypothesis"):  # A GPU host may lack it, and no GPU test uses it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
NOTES = []


def pytest_addoption(parser):
    parser.addoption("--emulated", type=Path, help="folder with emulated builds of kernel sets")


def load_emulated(folder):
    """Puts the folder's modules in place of the installed ones, and returns their sets."""
    paths = {path.name.partition(".")[0][1:]: path for path in sorted(folder.glob("_avx*.so"))}
    for name, path in paths.items():
        spec = importlib.util.spec_from_file_location(sets.module_name(name), path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    sets._request_tiles = lambda: None
    return [*paths, *(name for name, base in sets.EXTENDED_SETS.items() if base in paths)]


def pytest_configure(config):
    """Makes the best set that keeps float32 activations the default, on every host.

    The bounds against oracles assume those. Tests of the extended sets ask for them.
    """
    config.addinivalue_line("markers", "extended_sets: `kernel_set` also takes the extended sets")
    if importlib.util.find_spec(sets.module_name("portable")) is None:
        return  # A GPU host may have no CPU kernels.
    supported = sets.supported_sets()
    emulated = load_emulated(folder) if (folder := config.getoption("--emulated")) else []
    native = [name for name in supported if name not in emulated]
    ordered = [*sorted(native, key=sets.EXTENDED_SETS.__contains__), *emulated]
    sets.supported_sets = lambda: ordered
    if supported[0] in sets.EXTENDED_SETS:  # For the processes that the tests start.
        os.environ["TAILRACE_CPU_KERNELS"] = sets.runnable_sets()[0]


def pytest_generate_tests(metafunc):
    if "kernel_set" in metafunc.fixturenames:
        extended = metafunc.definition.get_closest_marker("extended_sets")
        names = [n for n in sets.runnable_sets() if extended or n not in sets.EXTENDED_SETS]
        metafunc.parametrize("kernel_set", names, scope="session")


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["notes"] = NOTES


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    NOTES.extend(getattr(node, "workeroutput", {}).get("notes", []))  # A crashed worker has none.


def pytest_terminal_summary(terminalreporter):
    for note in sorted(set(NOTES)):
        terminalreporter.write_line(note)


@pytest.fixture(scope="session")
def note():
    """Adds a line to the end of the test report."""
    return NOTES.append


@pytest.fixture
def kernels(kernel_set):
    from tailrace.kernels.cpu import backend

    return backend.CpuKernels(kernel_set, threads=3)


@pytest.fixture(scope="session")
def shared_folders(tmp_path_factory):
    return SharedFolders.of_this_run(tmp_path_factory)


@pytest.fixture(scope="session")
def tiny(shared_folders):
    """The folder of a tiny random model of a named kind. Copy it before changing it."""
    from tests.support.checkpoints import save_tiny

    return lambda kind="llama": shared_folders.get(kind, lambda folder: save_tiny(folder, kind))


@pytest.fixture(scope="session")
def packed(shared_folders):
    """The package of a model's folder. Copy it before changing it."""
    from tests.support.packages import pack_into

    def package_of(model, bits=4):
        name = f"packed-{bits}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:12]}"
        return shared_folders.get(name, lambda folder: pack_into(model, folder, bits))

    return package_of


@pytest.fixture(scope="session")
def qsrt_package(shared_folders):
    """A tiny QSRT package with an MTP layer. Copy it before changing it."""
    from tests.support.qsrt_packages import write_package

    return shared_folders.get("qsrt", write_package)


@pytest.fixture(scope="session")
def qsrt_decoded(qsrt_package, shared_folders):
    """The model of `qsrt_package`, as an ordinary checkpoint."""
    from tests.support.qsrt_packages import save_decoded

    return shared_folders.get("qsrt-decoded", lambda folder: save_decoded(qsrt_package, folder))


@pytest.fixture(scope="session")
def predicting_v4(shared_folders):
    """The tiny DeepSeek-V4, with an MTP layer."""
    from tests.support.deepseek_v4 import save_predicting

    return shared_folders.get("predicting-v4", save_predicting)


@pytest.fixture(scope="session")
def trained(shared_folders):
    """A tiny model whose replies can be guessed in part, with an MTP layer that does so."""
    from tests.support.predictors import save_trained

    return shared_folders.get("trained", save_trained)


@pytest.fixture(scope="session")
def drafters(trained, shared_folders):
    """Each drafter's settings for the trained model."""
    from tests.support.drafts import save_blurred

    blurred = shared_folders.get("blurred", lambda folder: save_blurred(trained, folder))
    return {
        "ngram": {"speculate": "ngram"},
        "draft": {"speculate": "draft", "draft_model": str(blurred)},
        "mtp": {"speculate": "mtp"},
    }


@pytest.fixture(scope="session")
def distilgpt2():
    if error := why_missing(DISTILGPT2):
        pytest.skip(f"{DISTILGPT2} is not available: {error}")
    return DISTILGPT2


@pytest.fixture(scope="session")
def real_model(request, note):
    if error := why_missing(SMOLLM):
        fallback = request.getfixturevalue("distilgpt2")
        note(f"{SMOLLM} is not available, so the tests used {fallback}: {error}")
        return fallback
    return SMOLLM


@pytest.fixture
def collector(request, monkeypatch):
    """An OTLP collector that the OTEL_* variables point to."""
    from tests.support.collectors import collecting

    with collecting(getattr(request, "param", "http/protobuf")) as running:
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture(scope="session")
def shared_server(tiny):
    """A real `tailrace serve` process with the tiny Llama, shared by every test."""
    from tests.support.servers import serving

    with serving(tiny(), "--served-model-name", "tiny", "--max-num-seqs", "4") as running:
        yield running


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.assert_unharmed()


@pytest.fixture(scope="session")
def real_server(real_model, tmp_path_factory):
    from tests.support.servers import serving

    flags = ["--device", "cpu", "--served-model-name", "real", "--kv-cache-tokens", "4096"]
    if real_model != SMOLLM:
        (template := tmp_path_factory.mktemp("real") / "plain.jinja").write_text(
            "{% for message in messages %}{{ message.content }}\n{% endfor %}"
        )
        flags += ["--chat-template", template]
    with serving(real_model, *flags) as running:
        yield running
        running.assert_unharmed()
