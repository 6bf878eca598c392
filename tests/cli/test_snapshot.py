import enum
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import pinlane
from pinlane.cli.main import main
from pinlane.cli.snapshot import summary as snapshot_summary
from pinlane.system.sizes import MIB

SAMPLE = Path(__file__).parent / "samples" / "snapshot-v1.pickle"
ODD_NAME = '<img src=x>"&[b]\x1b[2J:smile:\udc80'


def run(*args):
    return CliRunner().invoke(main, ["snapshot", *map(str, args)], catch_exceptions=False)


def changed(change):
    data = pickle.loads(SAMPLE.read_bytes())
    change(data)
    return pickle.dumps(data, 4)


def rename(data):
    for segment in data["segments"]:
        segment["owner"] = segment["pool_name"] = ODD_NAME
        for frame in (frame for block in segment["blocks"] for frame in block["frames"]):
            frame["filename"] = frame["name"] = ODD_NAME
    for event in data["device_traces"][0]:
        event["owner"] = ODD_NAME


def test_the_sample_of_format_1_says_who_holds_what():
    lines = [" ".join(line.split()) for line in run(SAMPLE).output.splitlines()]
    assert lines[0] == "88.0 MiB pinned, 67.2 MiB in use; peak 88.0 MiB; limit 128.0 MiB"
    assert lines[3] == "kv cache (sim) 10 43.0 MiB 35.0 MiB 5.0 MiB 3.0 MiB"
    assert "35.0 MiB 9x serve.py:8 in kv_block" in lines
    assert lines[-2:] == ["Refused:", "64.0 MiB at 0.847 s serve.py:8 in kv_block"]


def test_json_agrees_with_the_process_that_dumped(host, tmp_path):
    with pinlane.use_mem_pool(pinlane.MemPool("mine")):
        kept = pinlane.empty(1000, np.uint8)
    pinlane.set_memory_limit("unlimited")
    pinlane.dump_snapshot(tmp_path / "dump")
    report = json.loads(run(tmp_path / "dump", "--json", "--html", tmp_path / "page").output)
    assert (report["reserved_bytes"], report["limit_bytes"]) == (MIB, None)
    assert [(h["pool"], h["requested_bytes"]) for h in report["holders"]] == [("mine", kept.nbytes)]
    assert "record_history()" in run(tmp_path / "dump").output
    assert "record_history()" in (tmp_path / "page").read_text()


@pytest.mark.parametrize(("max_entries", "in_use"), [(99, [3, 1, 2, 1, 1, 1]), (2, [2, 1, 1, 1])])
def test_the_timeline_is_right_when_the_trace_lacks_its_start(host, tmp_path, max_entries, in_use):
    kept, early = pinlane.empty(MIB, np.uint8), pinlane.empty(2 * MIB, np.uint8)
    pinlane.record_history(max_entries=max_entries)
    try:
        del early
        pinlane.empty(kept.nbytes, np.uint8)
        pinlane.dump_snapshot(tmp_path / "dump")
    finally:
        pinlane.record_history(False)
    timeline = snapshot_summary.read(tmp_path / "dump", None).timeline
    assert {moment.reserved_bytes for moment in timeline} == {3 * MIB}
    assert [moment.requested_bytes // MIB for moment in timeline] == in_use


def test_names_stay_text(tmp_path):
    (tmp_path / "<i>.pickle").write_bytes(changed(rename))
    output = run(tmp_path / "<i>.pickle", "--html", tmp_path / "page.html").output
    assert '<img src=x>"&[b]?[2J:smile:?' in output
    page = (tmp_path / "page.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert not any(text in page for text in ("<img", "<i>.", "<script", "http:", "https:"))


def test_a_pickle_with_code_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "dump").write_bytes(changed(lambda data: data.update(extra=MakesAFolder())))
    result = run(tmp_path / "dump")
    assert (result.exit_code, "more than plain data" in result.output) == (1, True)
    assert not (tmp_path / "ran").exists()


def share_a_list_of_blocks(data):
    data["segments"].append(dict(data["segments"][0]))


def repeat_blocks(data):
    data["segments"][0]["blocks"] *= 3000
    data["segments"][:] = data["segments"][:1] * 3000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a file that"),
        (b'{"segments": []}', "not a file that"),
        (pickle.dumps([1]), "not a file that"),
        (SAMPLE.read_bytes()[:3000], "damaged"),
        (SAMPLE.read_bytes().replace(b"\n", b"\r\n"), "damaged"),
        (changed(lambda d: d["pinlane"].update(version=2)), "format 2.*Upgrade"),
        (changed(lambda d: d["segments"][0].pop("owner")), "'owner' is missing"),
        (changed(lambda d: d["segments"][0].update(total_size=5)), "do not add up"),
        (changed(lambda d: d["device_traces"][0][0].update(size=-1)), "'size'"),
        (changed(lambda d: d.update({(1, 2): 3})), "key is not text"),
        (changed(repeat_blocks), "more than once"),
        (changed(lambda d: d["device_traces"][0].extend(d["device_traces"][0])), "more than once"),
        (changed(share_a_list_of_blocks), "more than once"),
        (changed(lambda d: d.pop("pinlane")), "not a file that"),
        (b"\x80\x04" + b"}" * 9000 + b".", "far more than its size"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "more than plain data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_clear_refusal_and_no_page(tmp_path, content, message):
    (tmp_path / "dump").write_bytes(content)
    with pytest.raises(pinlane.PinlaneError, match=message):
        snapshot_summary.read(tmp_path / "dump", None)
    assert run(tmp_path / "dump", "--html", tmp_path / "page").exit_code == 1
    assert not (tmp_path / "page").exists()


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 5400), st.integers(0, 255)), min_size=1, max_size=3))
def test_no_damage_ends_in_a_traceback(tmp_path, damage):
    content = bytearray(SAMPLE.read_bytes())
    for at, byte in damage:
        content[at] = byte
    (tmp_path / "dump").write_bytes(content)
    result = run(tmp_path / "dump", "--html", tmp_path / "page")
    assert result.output.startswith("Error: ") if result.exit_code else "pinned" in result.output


def test_bad_options_and_paths_are_named(tmp_path):
    dump = shutil.copy(SAMPLE, tmp_path)
    for args, message in [
        ((dump, "--max-size", "1KiB"), "larger than 1.0 KiB. Raise --max-size"),
        ((dump, "--max-size", "big"), "--max-size"),
        ((dump, "--html", dump), "would overwrite"),
        ((dump, "--html", tmp_path / "absent" / "page"), "Cannot write"),
        ((tmp_path / "absent",), "No such file"),
    ]:
        result = run(*args)
        assert result.exit_code
        assert message in result.output
    assert run(dump, "--max-size", "1T").exit_code == 0


@pytest.mark.full
def test_the_page_in_a_real_browser(tmp_path):
    from selenium import webdriver

    (tmp_path / "dump").write_bytes(changed(rename))
    run(tmp_path / "dump", "--html", tmp_path / "page.html")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        browser.get((tmp_path / "page.html").as_uri())

        def find(selector):
            return browser.find_elements("css selector", selector)

        assert find("td")[0].text.startswith("<img src=x>")
        assert not find("img, script")
        assert not browser.get_log("browser")
        assert 0 < find("path.live")[0].size["height"] < find("path.idle")[0].size["height"]
        largest, second, *_ = (bar.size["width"] for bar in find(".bar"))
        assert second / largest == pytest.approx(20 / 24, abs=0.01)
        find("summary")[0].click()
        assert "\n" in find("details")[0].text


def test_refusals_have_their_total_and_the_pool_limit_behind_them(host, tmp_path):
    pinlane.record_history()
    try:
        with pinlane.use_mem_pool(pinlane.MemPool("<kv>", limit=2 * MIB)):
            for _ in range(25):
                with pytest.raises(pinlane.OutOfPinnedMemoryError):
                    pinlane.empty(3 * MIB, np.uint8)
        pinlane.dump_snapshot(tmp_path / "dump")
    finally:
        pinlane.record_history(False)
    output = run(tmp_path / "dump", "--html", tmp_path / "page").output
    for text, name in ((output, "<kv>"), ((tmp_path / "page").read_text(), "&lt;kv&gt;")):
        assert "25 in all; the last 20 follow" in text
        assert f"25 by the pool limit of 2.0 MiB for {name}" in text
    assert json.loads(run(tmp_path / "dump", "--json").output)["refusal_count"] == 25


class Name(str):
    pass


@pytest.mark.parametrize(
    "name",
    [
        enum.StrEnum("Pools", {"KV": "kv"}).KV,
        enum.Enum("Pools", {"KV": "kv"}, type=str).KV,
        np.str_("kv"),
        Name("kv"),
    ],
    ids=lambda name: type(name).__mro__[1].__name__,
)
def test_look_alikes_of_text_and_numbers_are_dumped_as_plain_ones(host, tmp_path, name):
    sizes = enum.IntEnum("Sizes", {"POOL": 2 * MIB, "ALL": 10**30})
    pinlane.set_memory_limit(sizes.ALL)
    pinlane.record_history()
    try:
        with pinlane.use_mem_pool(pinlane.MemPool(name, limit=sizes.POOL)):
            kept = eval(compile("pinlane.empty(np.int64(100), np.uint8)", name, "eval"))
            for size in (np.int64(3 * MIB), 2**62):
                with pytest.raises(pinlane.OutOfPinnedMemoryError):
                    pinlane.empty((size,), np.uint8)
        pinlane.dump_snapshot(tmp_path / "dump")
    finally:
        pinlane.record_history(False)
    summary = snapshot_summary.read(tmp_path / "dump", None)
    assert [(h.owner, h.pool, h.requested_bytes) for h in summary.holders] == [
        ("kv (host)", "kv", kept.nbytes)
    ]
    assert summary.sites[0].stack[0] == "kv:1 in <module>"
    assert summary.limit_bytes == 10**30
    assert [refusal.pool_limit_bytes for refusal in summary.refusals] == [2 * MIB] * 2
    assert run(tmp_path / "dump", "--html", tmp_path / "page").exit_code == 0


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("max_size", ["1KiB", "1GiB"])
def test_a_snapshot_of_torchs_is_refused_with_the_command_that_reads_it(
    tmp_path, protocol, max_size
):
    data = pickle.loads(SAMPLE.read_bytes())
    del data["pinlane"]
    for segment in data["segments"]:
        del segment["owner"], segment["pool_name"], segment["kind"]
    (tmp_path / "cuda dump").write_bytes(pickle.dumps(data, protocol))
    result = run(tmp_path / "cuda dump", "--max-size", max_size)
    assert result.exit_code == 1
    assert f"python -m torch.cuda._memory_viz stats '{tmp_path}/cuda dump'" in result.output
