"""Tensors on several devices: moving them, falling back to the host, and what fails how."""

import contextlib
import copy
import gc
import itertools
import pickle
import sys
import threading

import numpy as np
import pytest
from counting import counted, run_python
from tiers import assert_close, assert_same, leaf, sample

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import distributions as D
from hotloop import nn, optim
from hotloop.runtime import devices
from hotloop.runtime.flush import flush


@pytest.fixture(params=["auto", "compile"])
def mode(request):
    with hl.mode(request.param):
        yield request.param


def test_a_tensor_goes_there_and_back(gpu):
    array = sample((3, 5), "float32")
    x = hl.asarray(array, device=gpu)
    array[0] = 0
    assert (x.device, x.to_device(gpu + ":0") is x, x.T.device) == (gpu, True, gpu)
    assert f"device={gpu!r}" in repr(x)
    for twin in (x.to_device("cpu").to_device(gpu), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert twin.device == gpu
        assert_same(twin, sample((3, 5), "float32"))


def test_numpy_operands_and_indices_follow_the_tensor(gpu):
    x, mask = hl.arange(4, device=gpu), np.array([True, False, True, False])
    x[[0]] = [7]
    results = [np.ones(4, int) + x, hl.where(mask, x, 0), x[mask], hl.concat([np.array([5]), x]), hl.zeros_like(x)]
    assert {y.device for y in results} == {gpu}
    assert [y.tolist() for y in results] == [[8, 2, 3, 4], [7, 0, 2, 0], [7, 2], [5, 7, 1, 2, 3], [0] * 4]


@pytest.mark.parametrize(
    "line",
    [
        "here + there",
        "there[hl.arange(2)]",
        "there[0] = here[0]",
        "there[...] = here",
        "hl.concat([here, there])",
        "nn.Linear(2, 2)(there)",
        "(there.requires_grad_() * 2).backward(here)",
        "there.requires_grad_().grad = here",
    ],
)
def test_two_devices_in_one_op_raise(gpu, line):
    with pytest.raises(ValueError, match="to_device"):
        exec(line, {"hl": hl, "nn": nn, "here": hl.ones(2), "there": hl.ones(2, device=gpu)})


def test_a_distribution_with_no_tensor_follows_what_it_meets(gpu):
    def results(device):
        x, normal, listed = hl.asarray([0.25, 0.75], device=device), D.Normal(0, 2), D.Normal([0.2, 0.8], 1, False)
        found = [
            normal.log_prob(x),
            D.Uniform(0, 2, False).cdf(x),
            D.Uniform(np.zeros(2, np.float32), 2, False).icdf(x),
        ]
        found += [D.kl_divergence(D.Normal(x, 1), normal), D.kl_divergence(normal, D.Normal(x, 1))]
        found.append(hl.vmap(listed.log_prob)(x)[0])
        assert {y.device for y in found} == {device} and normal.mean.device == "cpu"
        return hl.stack(found)

    with hl.mode("compile"):
        assert_close(results(gpu), results("cpu"))
        with pytest.raises(ValueError, match="to_device"):
            D.Normal(hl.zeros(()), 1).log_prob(hl.zeros((), device=gpu))


def test_a_loop_with_no_tensor_follows_those_that_it_captures(gpu):
    weight = hl.asarray(2.0, device=gpu).requires_grad_()
    with hl.mode("compile"):
        power, _ = hl.scan(lambda c, _: (c * weight, None), 1.0, length=3)
        count, copies = hl.scan(lambda c, _: (c + 1, weight.detach()), 0, length=2)
        found = [power, count, copies, hl.vmap(lambda x: x * weight.detach())(np.float32([1, 2]))]
        power.backward()
        assert [y.tolist() for y in (*found, weight.grad)] == [8, 2, [2, 2], [2, 4], 12]
        assert {y.device for y in found} == {gpu}
        assert hl.scan(lambda c, _: (c + 1, None), 0, length=2)[0].device == "cpu"
        with pytest.raises(ValueError, match="to_device"):
            hl.scan(lambda c, _: (c * weight * hl.ones(()), None), 1.0, length=3)


def test_gradients_of_every_order_cross_back(gpu, mode):
    x = leaf(np.array([1.0, 2.0]))
    y = ((x * x).to_device(gpu) * 3).to_device("cpu") * x
    (first,) = hl.autograd.grad(y.sum(), x, create_graph=True)
    first.sum().backward()
    assert (first.tolist(), x.grad.tolist(), x.grad.device) == ([9, 36], [18, 36], "cpu")


def test_a_split_model_trains_like_a_whole_one(gpu):
    def losses(device):
        hl.random.seed(0)
        front, middle, back = nn.Linear(6, 8), nn.Linear(8, 8).to(device), nn.Linear(8, 3)
        optimizer = optim.AdamW([*front.parameters(), *middle.parameters(), *back.parameters()], lr=0.05)
        for step in range(6):
            x = hl.tanh(front(hl.asarray(sample((5, 6), "float32", step)))).to_device(device)
            loss = F.cross_entropy(back(hl.tanh(middle(x)).to_device("cpu")), hl.arange(5) % 3)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert_close(np.float32([*losses(gpu)]), np.float32([*losses("cpu")]))


def test_work_on_the_host_costs_the_device_no_copy_of_its_weights(gpu):
    weight = hl.zeros((9, 4), device=gpu).requires_grad_()
    optimizer = optim.SGD([weight], lr=1)
    with counted() as change:
        for _ in range(5):
            optimizer.zero_grad()
            (weight * (hl.asarray(np.ones(4, np.float32)) * 2).to_device(gpu)).sum().backward()
            optimizer.step()
    # The host's stage is not the last, so it works on a copy of its four ones.
    assert (weight.tolist(), change.runs[-1].copied_bytes) == ([[-10] * 4] * 9, 16)


def test_a_bad_index_on_one_device_leaves_the_writes_on_the_other(gpu, mode):
    here, there = hl.asarray([1.0, 2.0]), hl.asarray([3.0, 4.0], device=gpu)
    here += 1
    picked = there[(hl.arange(3) + 0).to_device(gpu)]
    with pytest.raises(IndexError):
        picked.tolist()
    assert here.tolist() == [2, 3]


def test_a_module_moves_with_its_gradients_buffers_and_ties(gpu):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = weight = model[0].weight
    model(hl.asarray(sample((4, 2), "float32"))).sum().backward()
    state, gradient = model.state_dict(), weight.grad.numpy()
    assert model.to(gpu)[2].weight is weight and weight.is_leaf and weight.grad.device == gpu
    assert_same(weight.grad, gradient)
    for name, tensor in model.state_dict().items():
        assert tensor.device == gpu
        assert_same(tensor, state[name])


def test_a_fallback_is_explained_and_copies_its_constant_once(gpu, mode):
    matrix = hl.eye(768, device=gpu) * 2
    hl.sync()
    for step in range(4):
        x = hl.asarray(np.full((768, 1), step, np.float32), device=gpu)
        with hl.explain() as report:
            before = hl.stats().transfers
            found = hl.linalg.solve(matrix, x * 2) + 1
            hl.sync()
        # The doubled operand goes out and the result comes back.
        assert hl.stats().transfers - before == 2 + (step == 0)
        assert found.tolist() == [[step + 1]] * 768
        assert f"fallback to the host, with copies both ways: solve from {gpu}" in str(report)


def test_a_cold_trace_stays_on_the_device(gpu):
    x = hl.asarray(sample((4, 4), "float32"), device=gpu)
    with counted() as change:
        y = hl.tanh(x @ x)[1:].sum()
    assert (change.transfers, change.reference_launches, change.native_launches) == (0, 0, 4)
    assert_close(y, np.tanh(x.numpy() @ x.numpy())[1:].sum())


def test_an_element_of_a_large_tensor_is_read_without_a_kernel_or_the_rest(gpu, monkeypatch):
    array = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    x, driver, sizes = hl.asarray(array, device=gpu), devices.backend(gpu).driver, []
    read = driver.read
    monkeypatch.setattr(driver, "read", lambda *arguments: sizes.append(arguments[-1].size) or read(*arguments))
    with counted() as change:
        assert (x[700, 3].item(), x.T[5:2:-1, 1].tolist()) == (array[700, 3], [1029, 1028, 1027])
    assert (sizes, change.native_launches) == ([4, 12], 0)


def test_a_read_is_not_stale_after_a_write_in_place(gpu, mode):
    x = hl.asarray(np.zeros(3, np.float32), device=gpu)
    seen = []
    for _ in range(5):
        x += 1
        seen.append(x.numpy())
    assert [array[0] for array in seen] == [1, 2, 3, 4, 5]
    counting = hl.arange(3, device=gpu)
    counting += 1
    assert (counting.tolist(), hl.arange(3, device=gpu).tolist()) == ([1, 2, 3], [0, 1, 2])


def test_saved_values_are_freed_at_their_last_use(gpu):
    pool = devices.backend(gpu).pool
    x = y = hl.asarray(np.ones(1 << 16, np.float32), device=gpu).requires_grad_()
    gc.collect()
    start, in_use = pool.held_bytes - pool.spare_bytes, []
    for _ in range(12):
        y = hl.tanh(y)
        y.register_hook(lambda g: in_use.append((pool.held_bytes - pool.spare_bytes - start) >> 18))
        hl.sync()
    y.sum().backward()
    assert in_use[0] >= 12 and in_use[-1] <= 4 and x.grad.device == gpu


def test_running_out_of_memory_loses_nothing_else(gpu, mode):
    weight = hl.asarray(np.ones(3, np.float32), device=gpu).requires_grad_()
    optimizer = optim.SGD([weight], lr=1)
    pending = hl.ones(3, device=gpu) * 2
    weight.sum().backward()
    huge = hl.ones(1 << 42, device=gpu)
    optimizer.step()
    with pytest.raises(MemoryError, match="cannot give"):
        huge[0].item()
    assert (weight.tolist(), pending.tolist()) == ([0] * 3, [2] * 3)
    optimizer.step()
    assert weight.tolist() == [-1] * 3


def test_a_plan_beyond_the_largest_allocation_runs_op_by_op(gpu, monkeypatch):
    backend, refused = devices.backend(gpu), []
    take_arena, array = backend.take_arena, np.ones((64, 16), np.float32)

    def limited(size):
        if size > array.nbytes:
            refused.append(size)
            raise MemoryError
        return take_arena(size)

    monkeypatch.setattr(backend, "take_arena", limited)
    x, weight = hl.asarray(array, device=gpu), hl.asarray(array[:16] / 16, device=gpu)
    with hl.mode("compile"):
        assert_same(x @ weight @ weight @ weight, array)
    assert refused


def test_ctrl_c_at_any_call_of_a_flush_writes_once(gpu):
    def interrupt(frame, event, argument):
        nonlocal left
        # Python ignores an exception in a finalizer.
        is_ours = "hotloop" in frame.f_globals.get("__name__", "") and "DeviceBuffer" not in frame.f_code.co_qualname
        if event in ("call", "c_return") and is_ours and (left := left - 1) == 0:
            raise KeyboardInterrupt

    x, y = (hl.asarray(np.zeros(shape, np.float32), device=gpu) for shape in (3, (2, 5)))
    with hl.mode("compile"):
        for step in itertools.count(1):
            x += 1
            y[0] += 2
            left = step - 4
            sys.setprofile(interrupt)
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    flush()
            finally:
                sys.setprofile(None)
            assert (x.tolist()[0], y.tolist()[0][0]) == (step, 2 * step)
            if left > 0:
                break
    assert step > 20, "the flush made too few calls to have been interrupted"
    assert not devices.backend(gpu).driver.lock._is_owned()


def test_random_numbers_are_those_of_the_host(gpu):
    def draws(device):
        hl.random.seed(3)
        uniform, whole = hl.random.uniform(999, device=device), hl.random.randint(-5, 70, 999, device=device)
        return uniform, whole, F.dropout(hl.ones(999, device=device)), hl.random.normal(999, device=device)

    *exact, (ours, theirs) = zip(draws(gpu), draws("cpu"))
    assert_close(ours, theirs)
    for ours, theirs in exact:
        assert_same(ours, theirs)


def test_repeated_indices_add_up_in_order(gpu):
    rows, values = np.random.default_rng(0).integers(0, 7, 3001), sample(3001, "float32")
    expected = np.zeros(7, np.float32)
    np.add.at(expected, rows, values)
    assert_same(hl.scatter_add(hl.zeros(7, device=gpu), rows, values), expected)


def test_threads_share_a_device(gpu):
    def work(number):
        x = hl.asarray(np.zeros(3, np.float32), device=gpu)
        for _ in range(50):
            x += number
            results[number] = x.tolist()

    results = {}
    threads = [threading.Thread(target=work, args=(float(number),)) for number in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == {number: [50 * number] * 3 for number in range(4)}


def test_a_forked_child_keeps_the_host_and_is_told_about_the_device(gpu):
    assert run_python(f"""
        import os
        x = hl.asarray([1.0], device={gpu!r})
        if os.fork() == 0:
            hl.sync()
            try:
                print(hl.ones(2).sum().item(), flush=True)
                (x + 1).item()
            except RuntimeError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print((x + 1).item())
    """) == ["2.0", "True", "2.0"]


def test_importing_loads_no_gpu_library_and_a_missing_one_is_named():
    assert run_python("""
        import sys
        print(any(name.startswith(("pyopencl", "cuda", "hotloop.backends.gpu")) for name in sys.modules))
        sys.modules["pyopencl"] = sys.modules["cuda"] = None
        for device in ("opencl", "cuda"):
            try:
                hl.zeros(1, device=device)
            except ImportError as error:
                print(str(error).split()[-1])
    """) == ["False", "hotloop[opencl]", "hotloop[cuda]"]


def test_a_missing_driver_says_what_to_install(tmp_path):
    program = """
        for device in ("opencl", "cuda"):
            try:
                hl.zeros(1, device=device)
            except RuntimeError as error:
                print("install" in str(error))
    """
    hidden = {"OCL_ICD_VENDORS": tmp_path, "OCL_ICD_FILENAMES": "", "CUDA_VISIBLE_DEVICES": ""}
    assert run_python(program, **hidden) == ["True", "True"]


def test_a_device_past_the_last_is_refused(gpu):
    with pytest.raises(RuntimeError, match="device 99"):
        hl.zeros(1, device=f"{gpu}:99")
