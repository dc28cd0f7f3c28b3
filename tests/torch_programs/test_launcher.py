"""`python -m hotloop.torch`, beside `python`."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

import hotloop as hl
from hotloop.torch.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

TRAINING = """
import sys
import torch
from torch import nn

class Rows(torch.utils.data.TensorDataset):
    pass

class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.LazyLinear(1), nn.Parameter(torch.ones(()))

    def predict(self, x):
        return self.layer(x) * self.scale

if __name__ == "__main__":
    torch.manual_seed(0)
    model, rows = Sampler(), Rows(torch.randn(8, 3))
    model.predict(rows[:][0])
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    for (x,) in torch.utils.data.DataLoader(rows, 2, num_workers=1, multiprocessing_context=sys.argv[1], timeout=120):
        optimizer.zero_grad()
        (loss := model.predict(x).square().mean()).backward()
        optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()["state"], loss.detach()], sys.argv[2])
    print(*{type(x).__module__ for x in model.parameters()})
    raise KeyError("the end")
"""


def test_a_script_trains_with_spawned_workers_and_its_file_needs_no_hotloop(tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINING)
    command = [sys.executable, "-m", "hotloop.torch", script, "spawn", tmp_path / "ours"]
    launched = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (launched.returncode, launched.stdout) == (1, "hotloop.torch.tensor\n"), launched.stderr
    assert launched.stderr.endswith("KeyError: 'the end'\n") and launched.stderr.count('File "') == 1
    assert b"hotloop" not in (tmp_path / "ours").read_bytes()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError, match="the end"):
        patch.setattr(sys, "argv", [script, "fork", tmp_path / "theirs"])
        exec(TRAINING, {"__name__": "__main__"})
    torch.testing.assert_close(torch.load(tmp_path / "ours"), torch.load(tmp_path / "theirs"), rtol=1e-4, atol=1e-5)


def launch(directory, *arguments):
    """The exit code. A forked process stands for a new one, which would take seconds to import PyTorch."""

    def run():
        os.chdir(directory)
        sys.argv, sys.path[:0] = ["launcher", *arguments], [str(directory)]
        main()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("start", [["tool/__main__.py"], ["tool"], ["-m", "tool"], ["-c", None]], ids=str)
def test_a_program_sees_what_python_would_show_it(start, tmp_path, capfd):
    source = "import sys; print(__name__, sys.argv, sys.path[0], globals().get('__file__'), flush=True); sys.exit(3)"
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__main__.py").write_text(source)
    arguments = [*[x or source for x in start], "-h", "two words"]
    expected = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert launch(tmp_path, *arguments) == expected.returncode == 3
    assert capfd.readouterr().out == expected.stdout


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "usage"), (["-m"], "usage"), (["-u", "x.py"], "usage"), (["x.py"], "can't open")]
)
def test_a_wrong_command_is_explained(arguments, message, tmp_path, capfd):
    assert launch(tmp_path, *arguments) == 2
    assert message in capfd.readouterr().err


def test_hotloop_takes_the_programs_thread_count(tmp_path, monkeypatch):
    monkeypatch.delenv("HOTLOOP_NUM_THREADS", raising=False)
    count = hl.get_num_threads() % 8 + 1
    source = f"import sys, torch, hotloop; torch.set_num_threads({count}); sys.exit(10 + hotloop.get_num_threads())"
    assert launch(tmp_path, "-c", source) == 10 + count


def test_a_weight_stays_plain_while_a_view_of_it_is_held(tmp_path):
    source = """
import torch
model = torch.nn.Linear(2, 2)
held = model.weight.detach()
model(torch.ones(2)).sum().backward()
held.zero_()
assert not model.weight.any() and type(model.bias).__module__ == "hotloop.torch.tensor"
del held
assert model(torch.ones(2)).tolist() == model.bias.tolist() and type(model.weight) is type(model.bias)
"""
    assert launch(tmp_path, "-c", source) == 0


def test_an_average_that_is_never_called_comes_to_be_accelerated(tmp_path):
    source = """
import copy, torch, hotloop
model = torch.nn.Linear(2, 2)
average, unused, start = copy.deepcopy(model), copy.deepcopy(model), model.bias.detach().clone()
for _ in range(3):
    before = hotloop.stats().torch_fallbacks
    model(torch.ones(2))
    for mean, weight in zip(average.parameters(), model.parameters()):
        mean.data.add_(weight.data)
assert hotloop.stats().torch_fallbacks == before and type(unused.bias) is torch.nn.Parameter
assert torch.allclose(average.bias, 4 * start)
"""
    assert launch(tmp_path, "-c", source) == 0


def test_a_model_stays_plain_while_it_is_built(tmp_path):
    source = """
import torch
class Probing(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        assert type(self(torch.ones(2))) is torch.Tensor
assert type(Probing()(torch.ones(2))) is not torch.Tensor
"""
    assert launch(tmp_path, "-c", source) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, PyTorch has another OpenMP")
@pytest.mark.parametrize("is_chosen", [False, True])
def test_openmp_gets_too_many_threads_to_spin_unless_the_user_has_chosen(is_chosen, tmp_path, monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("HOTLOOP_NUM_THREADS", raising=False)
    if is_chosen:
        monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    source = f"""
import os, torch
from hotloop.torch import accelerate, threads
threads.stop_openmp_spinning.cache_clear()
torch.set_num_threads(2)
before = len(os.listdir("/proc/self/task"))
accelerate(torch.ones(1))
assert len(os.listdir("/proc/self/task")) - before == {0 if is_chosen else max(len(os.sched_getaffinity(0)), 2)}
"""
    assert launch(tmp_path, "-c", source) == 0
