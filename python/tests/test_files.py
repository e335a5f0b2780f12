import array
import errno
import fcntl
import io
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import millrace
import numpy
import pytest

MIB = 1 << 20


def contents(size, seed=0):
    return random.Random(seed).randbytes(size)


def test_only_a_volume_is_native(volume, tmp_path):
    for folder in (volume, tmp_path):
        (folder / "f").touch()
    assert millrace.is_native(volume / "f") and millrace.is_native(
        f"millrace://{volume}/f"
    )
    assert millrace.is_native(f"millrace:/{volume}/f")
    assert not millrace.is_native(tmp_path / "f")


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_and_reads_match_a_model(folder, seed):
    chance = random.Random(seed)
    model = bytearray()
    with millrace.open(folder / "f", "wb", buffer_size=4096) as file:
        for _ in range(30):
            data = chance.randbytes(chance.randrange(1, 1 << chance.randrange(1, 23)))
            offset = chance.choice([len(model), len(model), chance.randrange(12 * MIB)])
            file.seek(offset)
            assert file.write(data) == len(data)
            model.extend(bytes(max(offset + len(data) - len(model), 0)))
            model[offset : offset + len(data)] = data
        assert file.seek(0, os.SEEK_END) == len(model)
    assert (folder / "f").read_bytes() == model

    ranges = [
        (
            chance.randrange(len(model) + 9),
            chance.randrange(1 << chance.randrange(1, 23)),
        )
        for _ in range(60)
    ]
    expected = [model[offset : offset + size] for offset, size in ranges]
    assert millrace.read_ranges((folder / "f", *each) for each in ranges) == expected
    with millrace.open(folder / "f") as file:
        buffers = [bytearray(size) for _, size in ranges]
        counts = millrace.read_into(
            (file, offset, buffer) for (offset, _), buffer in zip(ranges, buffers)
        )
        assert [buffer[:count] for buffer, count in zip(buffers, counts)] == expected
        assert file.read(5) + file.read() == model


def test_a_batch_spans_more_files_than_may_be_open_and_several_file_systems(
    volume, tmp_path
):
    paths = [(volume, tmp_path)[number % 2] / str(number) for number in range(600)]
    for number, path in enumerate(paths):
        path.write_bytes(contents(number, number))
    descriptors = len(os.listdir("/proc/self/fd"))
    assert millrace.read_files(paths) == [
        contents(number, number) for number in range(600)
    ]
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize(("limit", "threads"), [(1024, 8), (200, 1), (200, 8)])
def test_batches_stay_within_the_limit_of_open_files(folder, limit, threads):
    paths = [folder / str(number) for number in range(300)]
    for path in paths:
        path.write_text(path.name)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        with ThreadPoolExecutor(threads) as pool:
            batches = list(pool.map(millrace.read_files, [paths * 3] * threads))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert batches == [[path.name.encode() for path in paths] * 3] * threads


def test_any_writable_contiguous_buffer_is_filled(folder):
    (folder / "f").write_bytes(contents(4096))
    buffers = [
        numpy.empty((32, 32), "float32"),
        array.array("d", [0] * 512),
        mmap.mmap(-1, 4096),
        bytearray(),
    ]
    assert millrace.read_into((folder / "f", 0, buffer) for buffer in buffers) == [
        4096,
        4096,
        4096,
        0,
    ]
    assert all(bytes(buffer) == contents(4096) for buffer in buffers[:3])


def test_a_library_may_write_through_the_descriptor(folder):
    with millrace.open(folder / "f", "wb") as file:
        file.write(b"head ")
        os.write(file.fileno(), b"body ")
        file.write(b"tail ")
        numpy.frombuffer(b"array", "uint8").tofile(file)
        file.write(b".")
    assert (folder / "f").read_bytes() == b"head body tail array."


def test_processes_that_inherit_a_writer_write_over_nothing(folder):
    with millrace.open(folder / "f", "wb") as file:
        child = os.fork()
        try:
            for _ in range(300):
                file.write(b"p" if child else b"c")
                file.flush()
        finally:
            if child == 0:
                os._exit(0)
        os.waitpid(child, 0)
    assert sorted((folder / "f").read_bytes()) == sorted(b"pc" * 300)


def test_mistakes_name_their_cause(folder):
    (folder / "f").write_bytes(b"x")
    for error, text, mistake in [
        (
            FileNotFoundError,
            "absent",
            lambda: millrace.read_files([folder / "f", folder / "absent"]),
        ),
        (IsADirectoryError, folder.name, lambda: millrace.open(folder)),
        (FileExistsError, "/f", lambda: millrace.open(folder / "f", "xb")),
        (ValueError, "own open", lambda: millrace.open(folder / "f", "a")),
        (ValueError, "positive", lambda: millrace.open(folder / "f", "wb", -1)),
        (TypeError, "integer", lambda: millrace.open(folder / "f", "wb", None)),
        (TypeError, "opened to read", lambda: millrace.read_files([io.BytesIO()])),
        (TypeError, "list of files", lambda: millrace.read_files(str(folder / "f"))),
        (TypeError, "list of files", lambda: millrace.read_files(folder / "f")),
        (
            TypeError,
            "list of ranges",
            lambda: millrace.read_ranges((folder / "f", 0, 1)),
        ),
        (
            TypeError,
            "tensor.numpy",
            lambda: millrace.read_into([(folder / "f", 0, [0])]),
        ),
        (
            TypeError,
            "a dimension",
            lambda: millrace.read_into([(folder / "f", 0, numpy.zeros(()))]),
        ),
        (TypeError, "read-only", lambda: millrace.read_into([(folder / "f", 0, b"x")])),
        (
            ValueError,
            "contiguous",
            lambda: millrace.read_into([(folder / "f", 0, numpy.zeros(9)[::2])]),
        ),
        (ValueError, "negative", lambda: millrace.read_ranges([(folder / "f", -1, 1)])),
        (ValueError, "negative", lambda: millrace.read_ranges([(folder / "f", 0, -1)])),
    ]:
        with pytest.raises(error, match=text):
            mistake()
    file = millrace.open(folder / "f")
    assert file.read() == b"x"
    file.close()
    with pytest.raises(ValueError, match="closed"):
        millrace.read_files([file])


def test_a_file_with_no_size_is_read_to_its_end():
    with open("/proc/version", "rb") as plain:
        text = plain.read()
    assert millrace.read_ranges(
        [("/proc/version", 0, None), ("/proc/version", 2, 3)]
    ) == [text, text[2:5]]


def test_a_pipe_is_refused_at_once_by_name(folder):
    os.mkfifo(folder / "p")
    for use in (millrace.open, millrace.is_native, lambda p: millrace.read_files([p])):
        with pytest.raises(OSError, match=r"a pipe cannot be used.*/p'"):
            use(folder / "p")
    with pytest.raises(OSError, match="/p'"):
        millrace.open(folder / "p", "wb")


@pytest.mark.parametrize(
    "use", [millrace.is_native, lambda p: millrace.read_files([p])]
)
def test_an_open_waits_for_a_lease_to_be_given_up(tmp_path, use):
    ignored = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(tmp_path / "f", "wb") as holder:
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        threading.Timer(0.2, holder.close).start()
        assert use(tmp_path / "f") in (False, [b""])
    signal.signal(signal.SIGIO, ignored)


def test_a_device_with_no_position_takes_writes():
    with millrace.open(os.devnull, "wb") as file:
        assert file.raw.write(b"abc") == 3


def test_a_reader_is_pickled_with_its_position(folder):
    (folder / "f").write_bytes(b"0123")
    with millrace.open(folder / "f") as file:
        file.read(1)
        assert pickle.loads(pickle.dumps(file)).read() == b"123"


def test_a_signal_ends_a_read_that_would_take_long(folder):
    (folder / "f").write_bytes(contents(16 * MIB))
    first, last = bytearray(16 * MIB), bytearray(1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with millrace.open(folder / "f") as file, pytest.raises(KeyboardInterrupt):
        ranges = [(file.descriptor, 0, first)] * 4000 + [(file.descriptor, 0, last)]
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        millrace._native.read_into(ranges)
    assert last == b"\0" != contents(1)
    assert millrace.read_files([folder / "f"]) == [contents(16 * MIB)]


def test_a_batch_of_very_different_sizes_is_read_whole(folder):
    data = contents(3 * MIB)
    (folder / "f").write_bytes(data)
    lengths = [100] * 1000 + [2 * MIB] + [50_000] * 20 + [1] * 1000
    with millrace.open(folder / "f") as file:
        got = millrace.read_ranges((file, *each) for each in enumerate(lengths))
    assert got == [data[at : at + length] for at, length in enumerate(lengths)]


def test_a_signal_during_a_flush_neither_repeats_nor_skips_bytes(folder):
    data = contents(32 * MIB)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with millrace.open(folder / "f", "wb", buffer_size=64 * MIB) as file:
        file.write(data)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            file.flush()
            time.sleep(60)
        file.write(b"end")
    assert (folder / "f").read_bytes() == data + b"end"


def test_a_signal_during_a_close_does_not_leave_the_file_open(folder):
    file = millrace.open(folder / "f", "wb")
    number = file.fileno()

    def interrupt_once_marked_closed(frame, event, function):
        if event == "c_return" and file.closed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt_once_marked_closed)
        file.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(number)


def test_256_mib_take_few_fuse_requests_and_no_fuse_read_or_write(volume, counted):
    data = numpy.random.default_rng(0).bytes(256 * MIB)
    with millrace.open(volume / "f", "wb") as file:
        file.write(data)
    before = counted("fuse_requests_total")
    assert millrace.read_files([volume / "f"])[0] == data
    assert counted("fuse_requests_total") - before < 20
    assert counted('fuse_requests_total.*"(read|write)"') == 0
    assert (
        counted("native_bytes_total")
        == counted("mount_request_bytes_sum")
        == 2 * len(data)
    )
    os.remove(volume / "f")


def test_a_write_shows_here_at_once_and_elsewhere_after_a_sync(volume, elsewhere):
    (volume / "f").write_bytes(b"a" * MIB)
    assert (volume / "f").read_bytes() == b"a" * MIB
    with (
        millrace.open(elsewhere / "f") as far,
        millrace.open(volume / "f", "wb") as file,
    ):
        assert millrace.read_files([far]) == [b""]
        for round_ in range(1, 4):
            data = contents(round_ * MIB, round_)
            file.seek(0)
            file.write(data)
            file.flush()
            assert (volume / "f").stat().st_size == len(data)
            assert (volume / "f").read_bytes() == data
            os.fsync(file.fileno())
            assert millrace.read_files([far]) == [data]


def test_a_mapping_and_a_writer_of_one_file_lose_nothing_of_each_other(volume):
    with millrace.open(volume / "f", "wb", buffer_size=1) as file:
        file.write(b"." * 4096)
        with open(volume / "f", "r+b") as other, mmap.mmap(other.fileno(), 0) as mapped:
            mapped[0:2] = b"mm"
            file.seek(2)
            file.write(b"ww")
            assert mapped[:5] == b"mmww."
    assert millrace.read_files([volume / "f"])[0][:5] == b"mmww."


def test_threads_and_forked_children_share_files_while_the_parent_reads(folder):
    data = contents(8 * MIB)
    (folder / "f").write_bytes(data)
    file = millrace.open(folder / "f")
    failures = []

    def read(seed):
        chance = random.Random(seed)
        for _ in range(15):
            offset = chance.randrange(len(data))
            if millrace.read_ranges([(file, offset, 3 * MIB)]) != [
                data[offset : offset + 3 * MIB]
            ]:
                failures.append(seed)

    threads = [threading.Thread(target=read, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    children = []
    for seed in range(3, 8):
        if (child := os.fork()) == 0:
            status = 1
            try:
                read(seed)
                status = len(failures)
            finally:
                os._exit(status)
        children.append(child)
    for thread in threads:
        thread.join()
    assert not failures and [os.waitpid(child, 0)[1] for child in children] == [0] * 5


def test_permissions_are_those_of_the_mount(volume):
    volume.chmod(0o755)
    for name, mode in [("secret", 0o600), ("public", 0o644), ("program", 0o4777)]:
        (volume / name).write_bytes(b"x")
        (volume / name).chmod(mode)
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.setuid(1000)
            assert millrace.read_files([volume / "public"]) == [b"x"]
            for refused in (
                lambda: millrace.open(volume / "secret"),
                lambda: millrace.open(volume / "public", "wb"),
            ):
                with pytest.raises(OSError) as caught:
                    refused()
                assert caught.value.errno == errno.EACCES
            program = millrace._native.Descriptor(
                os.open(volume / "program", os.O_WRONLY)
            )
            assert program.is_native() and program.write(b"y") == 1
            program.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert (volume / "program").stat().st_mode & 0o7777 == 0o777
