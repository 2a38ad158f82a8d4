"""`embedgpu dataset`, on invented archives from a loopback server. No public address is ever asked."""

import gzip
import http.server
import io
import shlex
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from embedgpu.datasets import catalog, download, install


def tar_of(files, compression="gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


NEWS_FILES = {
    "ag_news_csv/train.csv": b'"3","Oil (Crude) Up: 2.5%","It\'s ""high""; why?<br />Ask!"\n"2","Won","Late goal"\n',
    "ag_news_csv/test.csv": b'"2","Cup lost","Own goal"',
}
NEWS_TRAIN = "__label__3 , oil ( crude ) up 2 . 5% , it ' s high why ? ask !\n__label__2 , won , late goal\n"
NEWS = tar_of(NEWS_FILES)
PLAYS = b"userID\tartistID\tweight\r\n" + b"\r\n".join(
    b"%d\t%d\t9" % (user, artist) for user in range(1501) for artist in (user % 7, 7 + user % 3)
)
ARCHIVES = {
    "ag_news": NEWS,
    "fb15k": tar_of(
        {f"FB15k/freebase_mtr100_mte100-{split}.txt": b"/m/a\t/likes\t/m/b\n" for split in ("train", "valid", "test")}
    ),
    "lastfm": zip_of({"user_artists.dat": PLAYS, "readme.txt": b"Invented."}),
    "cooking": tar_of({"cooking.stackexchange.txt": b"__label__egg __label__pan Fry/boil (Eggs)?\n" * 12406}),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        if server.status is None:
            server.released.wait(10)
            return
        body = ARCHIVES[self.path[1:]] if server.body is None else server.body
        self.send_response(server.status)
        self.send_header("Content-Length", str(len(body) + server.withheld))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, folder):
    """Takes the place of every data set's address. The cache is the folder `cache`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.status, served.body, served.withheld = 0, 200, None, 0
        served.released = threading.Event()
        for name, dataset in catalog.DATASETS.items():
            address = f"http://127.0.0.1:{served.server_port}/{name}"
            monkeypatch.setitem(catalog.DATASETS, name, dataset._replace(address=address))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (folder / "cache").mkdir()
        monkeypatch.setattr(install, "cache_folder", lambda: folder / "cache")
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.released.set()
        served.shutdown()


def files_under(folder):
    return sorted(path.name for path in Path(folder).rglob("*") if path.is_file())


def lines_of(path):
    return Path(path).read_text().splitlines()


def test_ag_news_is_normalised_as_by_starspace(cli):
    cli("dataset ag_news")
    assert Path("ag_news/train.txt").read_text() == NEWS_TRAIN
    assert lines_of("ag_news/test.txt") == ["__label__2 , cup lost , own goal"]


def test_fb15k_has_both_directions_and_three_splits(cli):
    cli("dataset fb15k -output deep/graph")
    assert files_under("deep/graph") == ["SOURCE.md", "test.txt", "train.txt", "valid.txt"]
    assert lines_of("deep/graph/valid.txt") == ["/m/a\t/likes\t__label__/m/b", "/m/b\treverse/likes\t__label__/m/a"]


def test_lastfm_has_a_line_for_each_user_and_none_for_the_header(cli):
    cli("dataset lastfm")
    assert lines_of("lastfm/train.txt") == [f"A{user % 7} A{7 + user % 3}" for user in range(1499)]
    assert lines_of("lastfm/test.txt") == ["A1 A9", "A2 A7"]


def test_cooking_is_split_as_in_the_tutorial(cli):
    cli("dataset cooking")
    assert len(lines_of("cooking/train.txt")) == 12404
    assert lines_of("cooking/test.txt") == ["__label__egg __label__pan fry / boil ( eggs ) ?"] * 2


@pytest.mark.parametrize("name", ARCHIVES)
def test_credit_and_terms_are_printed_and_kept(cli, name):
    printed, dataset = cli("dataset", name).out.decode(), catalog.DATASETS[name]
    for text in (printed, Path(name, "SOURCE.md").read_text(encoding="utf-8")):
        assert dataset.credit in text and dataset.terms in text


def test_the_suggested_commands_work(cli):
    train, test = cli("dataset", "ag_news", "-output", "my news").out.decode().splitlines()[-2:]
    cli(*shlex.split(train)[1:], "-device", "cpu")
    assert b"Total examples : 1" in cli(*shlex.split(test)[1:], "-device", "cpu").out


def test_the_cache_spares_a_download_until_it_is_damaged(cli, server):
    cli("dataset ag_news")
    cli("dataset ag_news")
    assert server.requests == 1
    Path("cache/datasets/ag_news").write_bytes(NEWS[:-5])
    assert "Downloading it again" in cli("dataset ag_news").err
    assert Path("cache/datasets/ag_news").read_bytes() == NEWS


def test_an_unwritable_cache_costs_only_a_warning(cli):
    Path("cache/datasets").touch()
    assert "not cached" in cli("dataset ag_news").err
    assert Path("ag_news/train.txt").read_text() == NEWS_TRAIN


def test_a_terminal_gets_a_bar(cli, monkeypatch):
    assert "%|" not in cli("dataset fb15k").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "100%|" in cli("dataset ag_news").err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 404}, "answered 404"),
        ({"status": None}, "silent"),
        ({"withheld": 10}, "cut short"),
        ({"body": b""}, "empty"),
        ({"body": b"\n<!DOCTYPE html><p>Sign in"}, "web page"),
        ({"body": NEWS[:-20]}, "not a whole"),
        ({"body": NEWS[:-8] + bytes(4) + NEWS[-4:]}, "CRC"),
        ({"body": zip_of(NEWS_FILES)[:-30]}, "not a whole"),
        ({"body": gzip.compress(b"no tar")}, "not a whole"),
        ({"body": ARCHIVES["lastfm"]}, "no file named train.csv"),
        ({"body": tar_of(NEWS_FILES | {"old/test.csv": b""})}, "2 files named test.csv"),
        ({"body": tar_of({"train.csv": b"1,a,b\nnonsense", "test.csv": b"1,a,b"})}, "line 2 of train.csv"),
        ({"body": tar_of({"train.csv": b"1,a,b", "test.csv": b""})}, "too few examples"),
    ],
)
def test_a_bad_download_is_explained_and_leaves_nothing(cli, server, monkeypatch, fault, cause):
    vars(server).update(fault)
    if server.status is None:
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    message = cli("dataset ag_news", expect=1).err
    assert cause in message and "-archive" in message
    assert files_under(".") == []


@pytest.mark.parametrize("kind", ["", "gz", "bz2", "xz", "zip"])
def test_an_archive_is_known_by_content_and_its_paths_are_not_used(cli, server, kind):
    files = {f"../{name}": content for name, content in NEWS_FILES.items()} | {"._train.csv": b"\0"}
    Path("download").write_bytes(zip_of(files) if kind == "zip" else tar_of(files, kind))
    cli("dataset ag_news -archive download")
    assert Path("ag_news/train.txt").read_text() == NEWS_TRAIN
    assert files_under(".") == ["SOURCE.md", "download", "test.txt", "train.txt"]
    assert server.requests == 0 and not Path("../ag_news_csv").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("agnews", "Did you mean ag_news?"),
        ("ag_news -archive absent.tgz", "'absent.tgz': No such file"),
        ("ag_news -archive cache", "directory"),
        ("ag_news -output train.txt", "not a folder"),
        ("ag_news -output .", "'train.txt' exists and is not from"),
    ],
)
def test_mistakes_are_named_before_any_download(cli, server, words, message):
    Path("train.txt").write_text("mine")
    assert message in cli(f"dataset {words}", expect=1).err
    assert server.requests == 0 and Path("train.txt").read_text() == "mine"


def test_one_data_set_does_not_replace_another(cli):
    cli("dataset ag_news -output data")
    cli("dataset fb15k -output data", expect=1)
    assert Path("data/train.txt").read_text() == NEWS_TRAIN


def test_unused_flags_are_reported(cli):
    assert "dataset does not use -label, -dim" in cli("dataset ag_news -label A -dim 5").err
