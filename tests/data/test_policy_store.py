import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from robots import Dot
from support import make_checkpoint

from robolearn import Box, Discrete, Image, Spec
from robolearn.core.errors import InputError
from robolearn.data.checkpoint import Checkpoint, Manifest
from robolearn.data.policy_store import PolicyStore, resolve
from robolearn.data.run import Run


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_checkpoint(Dot.spec).save(Run("run").checkpoint_path(0))
    return "run"


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (Box([-1, 0], [1, 2.5], "rad", ["pan", "lift"]), "pan -1 to 1 rad, lift 0 to 2.5 rad"),
        (Discrete([3, 2]), "one of 3, one of 2"),
    ],
)
def test_a_spec_is_shown_in_words(cli, action, words):
    spec = Spec({"eye": Image(9, 16), "q": Box([0, 0], [1, 1])}, action, 0.04)
    PolicyStore().save("it", Checkpoint(Manifest(spec, "ppo", {}, {}), {}), "here")
    rows = [" ".join(row.split()) for row in cli("policy", "show", "it")[1].splitlines()]
    assert {"observations eye 9x16x3, q 2", f"action {words}", "period 0.04 s"} < set(rows)


def test_a_policy_is_saved_listed_shown_renamed_described_and_removed(cli, run):
    def show(name):
        return json.loads(cli("policy", "show", name, "--json")[1])

    assert "holds no policies" in cli("policy", "list")[1]
    assert cli("policy", "save", run, "Würfel v1.2", "--description", "a\x1b[2J <b>")[0] == 0
    first = show("WÜRFEL v1.2")
    assert (first["name"], first["algorithm"]) == ("Würfel v1.2", "sac-rad")
    assert first["description"] == "a\x1b[2J <b>" and "a [2J <b>" in cli("policy", "list")[1]
    assert cli("policy", "rename", "würfel v1.2", "cube")[0] == 0
    assert cli("policy", "rename", "cube", "Cube")[0] == 0
    assert cli("policy", "describe", "cube", "pushes it")[0] == 0
    [listed] = json.loads(cli("policy", "list", "--json")[1])
    assert (listed["id"], listed["name"], listed["description"]) == (
        first["id"],
        "Cube",
        "pushes it",
    )
    assert "did you mean 'cube'" in cli("policy", "show", "cubes")[2]
    assert cli("policy", "remove", "cube")[0] == 0 and cli("policy", "remove", "cube")[0] == 2
    assert [path.name for path in PolicyStore().folder.iterdir()] == [".lock"]


def test_a_name_is_a_ref_unless_a_run_has_it(cli, run, tmp_path):
    flags = ("--robot", "robots:Dot", "--pace", "lockstep", "--episodes", 2, "--json")
    for verb, source, name in (("save", run, "dot"), ("import", resolve(run), "run")):
        assert cli("policy", verb, source, name)[0] == 0
    (tmp_path / "dot").mkdir()
    stored, original = (json.loads(cli("eval", ref, *flags)[1]) for ref in ("dot", run))
    assert stored["returns"] == original["returns"]
    assert resolve("run") == Run(run).newest_checkpoint()
    assert all(name.startswith("policy.") for name in Checkpoint.load(resolve("dot")).tensors)


def test_a_name_is_never_taken_twice(cli, run):
    for name in ("one", "two"):
        cli("policy", "save", run, name)
    before = cli("policy", "list", "--json")
    for command in (("save", run, "ONE"), ("rename", "two", "One")):
        code, _, errors = cli("policy", *command)
        assert code == 2 and "already" in errors
    assert cli("policy", "list", "--json") == before


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../out", "a/b", "/tmp/x", "a\\b", "~", "a@1", "a\n", "x" * 61, " a"]
)
def test_no_name_leads_out_of_the_store(cli, run, name):
    cli("policy", "save", run, "one")
    before = sorted(PolicyStore().folder.parent.rglob("*"))
    for command in (("save", run, name), ("rename", "one", name), ("remove", name)):
        assert cli("policy", *command)[0] == 2
    assert sorted(PolicyStore().folder.parent.rglob("*")) == before


def contend(path, writer):
    won = []
    for number in range(10):
        try:
            if writer % 2:
                PolicyStore().save(f"prize {number}", Checkpoint.load(path), "", str(writer))
            else:
                PolicyStore().save(
                    own := f"own {writer} {number}", Checkpoint.load(path), "", str(writer)
                )
                PolicyStore().rename(own, f"PRIZE {number}")
            won.append((f"prize {number}", str(writer)))
        except InputError:
            pass
    return won


def test_of_concurrent_writers_exactly_one_gets_each_name(run):
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        winners = [win for won in pool.map(contend, [resolve(run)] * 4, range(4)) for win in won]
    assert sorted(name for name, _ in winners) == [f"prize {number}" for number in range(10)]
    assert all(PolicyStore().label(name).description == writer for name, writer in winners)


def test_a_damaged_entry_hides_no_other_and_can_be_removed(cli, run):
    for name in ("good", "bad"):
        cli("policy", "save", run, name)
    PolicyStore().path("bad").with_name("label.json").write_text("{")
    code, output, errors = cli("policy", "list")
    assert code == 0 and "good" in output and "bad/label.json is unreadable" in errors
    assert cli("policy", "remove", "bad")[0] == 0
