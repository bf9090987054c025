"""The learner's log and the server's outbox."""

from dataclasses import replace

import numpy as np
import pytest
from robots import Counter
from support import make_step

from robolearn import Image
from robolearn.core.errors import RobolearnError
from robolearn.core.step import Source
from robolearn.data import experience, journal
from robolearn.data.experience import ExperienceLog
from robolearn.serve.outbox import Outbox
from robolearn.wire import codec
from robolearn.wire.v1.learner_pb2 import Record

SPEC = Counter.spec


def record(number, source=7):
    step = codec.encode_step(make_step(SPEC, index=number, fill=number))
    return Record(source=source, sequence=number, session=1, step=step)


def write(folder, numbers, max_bytes=10**9):
    log = ExperienceLog(folder, SPEC, max_bytes)
    for number in numbers:
        if not log.written.holds(record(number)):
            log.append(record(number), record(number).SerializeToString())
    log.close()
    return log


def numbers_in(folder, **options):
    return [found.sequence for _, found in experience.read(folder, **options)]


def test_a_resent_record_is_stored_once_also_across_restarts(tmp_path):
    write(tmp_path, [1, 2, 3, 2, 3])
    assert write(tmp_path, [3, 4]).safe.steps == 4
    assert numbers_in(tmp_path) == [1, 2, 3, 4]


def test_a_tail_torn_at_any_byte_is_cut_reported_and_filled_by_resending(tmp_path, caplog):
    write(tmp_path / "whole", [1, 2])
    [path] = journal.files_in(tmp_path / "whole")
    data = path.read_bytes()
    for missing in range(1, record(2).ByteSize() + 12, 5):
        folder = tmp_path / str(missing)
        folder.mkdir()
        (folder / path.name).write_bytes(data[:-missing])
        caplog.clear()
        assert experience.tally(folder).steps == 1
        write(folder, [1, 2, 3])
        assert "torn tail" in caplog.text
        assert numbers_in(folder) == [1, 2, 3]


def test_damage_costs_only_the_records_that_it_touches(tmp_path):
    write(tmp_path, range(1, 101))
    [path] = journal.files_in(tmp_path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(200):
        at = rng.integers(len(whole))
        path.write_bytes(whole[:at] + rng.bytes(20) + whole[at + 20 :])
        found = [found for _, found in experience.read(tmp_path)]
        assert len(found) >= 98
        assert all(each == record(each.sequence) for each in found)


def test_disk_use_is_bounded_and_the_count_goes_on(tmp_path):
    write(tmp_path, range(1, 2001), max_bytes=20_000)
    assert 15_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_000
    kept = numbers_in(tmp_path)
    assert kept == list(range(kept[0], 2001))
    assert experience.tally(tmp_path).steps == 2000
    assert 50 <= len(numbers_in(tmp_path, newest=50)) < len(kept) / 2


def test_the_count_outlasts_damage_and_says_what_is_missing(tmp_path):
    write(tmp_path, range(1, 101))
    [path] = journal.files_in(tmp_path)
    data = path.read_bytes()
    path.write_bytes(data[:2000] + bytes(2000) + data[4000:])
    left = len(numbers_in(tmp_path))
    ExperienceLog(tmp_path, SPEC, None, steps=100).close()
    assert write(tmp_path, [101]).safe.steps == experience.tally(tmp_path).steps == 101
    assert left < 90 and experience.on_disk(tmp_path)[::2] == (left + 1, 100 - left)


@pytest.mark.parametrize(
    ("simulated", "max_bytes", "deletes"),
    [(False, None, False), (True, None, True), (False, 20_000, True)],
)
def test_hardware_steps_go_only_when_asked_and_a_persons_never(
    tmp_path, monkeypatch, simulated, max_bytes, deletes
):
    monkeypatch.setattr(experience, "SIMULATED_BYTES", 20_000)
    log = ExperienceLog(tmp_path, replace(SPEC, simulated=simulated), max_bytes)
    for each in map(record, range(1, 601)):
        each.step.source = Source.HUMAN if each.sequence == 50 else Source.POLICY
        log.append(each, each.SerializeToString())
    log.close()
    kept, found = numbers_in(tmp_path), experience.on_disk(tmp_path)
    assert 50 in kept and (len(kept) < 600) == deletes
    assert found == (len(kept), sum(p.stat().st_size for p in tmp_path.iterdir()), 600 - len(kept))


def test_steps_of_an_earlier_camera_size_are_read_at_the_wanted_one(tmp_path):
    small, large = (replace(SPEC, observations={"eye": Image(n, n)}) for n in (4, 8))
    log = ExperienceLog(tmp_path, small, None)
    for number, spec in enumerate([small, large, small], 1):
        step = codec.encode_step(make_step(spec, index=number, fill=number))
        each = Record(source=1, sequence=number, step=step)
        log.change_spec(spec)
        log.append(each, each.SerializeToString())
    log.close()
    frames = [step.observation["eye"] for *_, step in experience.read_steps(tmp_path, large)]
    assert [(frame.shape, frame.mean()) for frame in frames] == [((8, 8, 3), n) for n in (1, 2, 3)]


def outbox_with(folder, numbers, max_bytes=10**9):
    outbox = Outbox(folder, max_bytes)
    outbox.spec = SPEC
    for number in numbers:
        outbox.add(record(number))
    return outbox


def send_all(outbox):
    sent = []
    while (data := outbox.peek()) is not None:
        sent.append(Record.FromString(data).sequence)
        outbox.mark_sent()
    return sent


def test_what_is_acknowledged_in_time_never_touches_the_disk(tmp_path):
    outbox = outbox_with(tmp_path, [1, 2])
    assert send_all(outbox) == [1, 2]
    outbox.spill(older_than=60)
    outbox.acknowledge({7: 2})
    outbox.close()
    assert not list(tmp_path.iterdir())


def test_the_rest_is_sent_again_in_order_from_disk_and_memory(tmp_path):
    outbox = outbox_with(tmp_path, [1, 2, 3])
    send_all(outbox)
    outbox.spill(older_than=0)
    outbox.add(record(4))
    outbox.acknowledge({7: 1, 8: 99})
    outbox.rewind()
    assert (send_all(outbox), outbox.transitions) == ([2, 3, 4], 3)
    outbox.acknowledge({7: 4})
    assert not list(tmp_path.iterdir()) and len(outbox) == 0


def test_the_next_server_takes_over_the_outbox(tmp_path):
    outbox_with(tmp_path, [1, 2, 3]).spill(older_than=0)  # and is killed
    heir = Outbox(tmp_path, 10**9)
    heir.acknowledge({7: 1})
    assert (heir.spec, heir.sources, send_all(heir)) == (SPEC, {7}, [2, 3])


def test_a_full_outbox_stops_the_server_and_loses_nothing(tmp_path):
    with pytest.raises(RobolearnError, match="wait for the learner"):
        outbox_with(tmp_path, range(1, 30), max_bytes=1000).spill(older_than=0)
    assert send_all(Outbox(tmp_path, 1000)) == list(range(1, 30))


def test_the_window_opens_as_the_link_proves_itself(tmp_path):
    outbox = outbox_with(tmp_path, range(1, 500))
    assert len(send_all(outbox)) == 32
    outbox.acknowledge({7: 32})
    assert len(send_all(outbox)) == 64
