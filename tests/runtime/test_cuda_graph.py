import pytest
import torch

from speckle_runner.networks.deep_decoder import DeepDecoder
from tests.support.fake_cuda import FakeGraph, simulate_gpu


def fit_decoder(device, step_counts=(1, 4, 3)):
    generator = torch.Generator().manual_seed(0)
    targets = torch.rand(len(step_counts), 2, 8, 8, generator=generator).to(device)
    decoder = DeepDecoder(targets[0], generator, 1e-3, 1e-4)
    for target, step_count in zip(targets, step_counts, strict=True):
        decoder.fit(target, step_count)
    return decoder().cpu()


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], FakeGraph.replay
    monkeypatch.setattr(FakeGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


def test_graph_is_captured_once_and_follows_new_targets(replays, caplog):
    with simulate_gpu():
        actual = fit_decoder("cuda")
    assert torch.equal(actual, fit_decoder("cpu"))
    assert (len(replays), len(set(replays))) == (1 + 2 + 3, 1)
    assert not caplog.records


def drop_first_kernel(graph):
    graph.__exit__(None, None, None)
    del graph.operations[0]


def invalidate_capture(graph):
    graph.__exit__(None, None, None)
    raise RuntimeError("capture invalidated\nSearch for it in the documentation")


@pytest.mark.parametrize(
    ("capture_end", "replay_count", "reason"),
    [(drop_first_kernel, 1, "differs from the eager step"), (invalidate_capture, 0, "invalidated")],
)
def test_faulty_graph_falls_back_to_eager_steps(
    replays, caplog, monkeypatch, capture_end, replay_count, reason
):
    monkeypatch.setattr(FakeGraph, "capture_end", capture_end)
    with simulate_gpu():
        actual = fit_decoder("cuda")
    assert torch.equal(actual, fit_decoder("cpu"))
    assert len(replays) == replay_count
    assert [message.endswith(reason) for message in caplog.messages] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_real_graph_is_accepted_and_matches_cpu(caplog):
    torch.testing.assert_close(fit_decoder("cuda"), fit_decoder("cpu"), atol=1e-3, rtol=0)
    assert not caplog.records
