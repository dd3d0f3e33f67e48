"""Tests the dataset cache: deduplicated copying, eviction, and protection of entries in use."""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import encode_pixels, make_noise_image

from data_pipelines.datasets import cache, packs
from data_pipelines.datasets.opening import ReadOptions, open_dataset
from data_pipelines.errors import PhotoError
from data_pipelines.utils import hashing

IMAGE_COUNT = 12
SCRIPT_PREAMBLE = "from data_pipelines.datasets.opening import open_dataset\nimport sys\n"


class CsvDataset:
    """A directory of distinct images with a CSV annotation file."""

    def __init__(self, directory):
        directory.mkdir()
        self.directory, self.csv = directory, directory / "boxes.csv"
        self.write_images(range(IMAGE_COUNT), seed=0)
        self.write_labels()

    def write_images(self, image_indices, seed):
        for image_index in image_indices:
            content = encode_pixels(make_noise_image(48, 64, seed=100 * seed + image_index))
            (self.directory / f"{image_index}.jpg").write_bytes(content)

    def write_labels(self, left=1, image_indices=range(IMAGE_COUNT)):
        rows = [f"{image_index}.jpg,{left},5,10,30,1" for image_index in image_indices]
        self.csv.write_text("\n".join(["image,x,y,width,height,important", *rows]))

    def open_prepared(self, **options):
        return open_dataset(str(self.csv), ReadOptions(**options), quiet=True)

    def verify_images(self, **options):
        """Asserts that the cached images equal the files, and returns their count."""
        images = read_images(self.open_prepared(**options))
        assert images == {name: (self.directory / name).read_bytes() for name in images}
        gc.collect()
        return len(images)


def read_images(dataset):
    return {record.name: record.image for split in dataset.splits.values() for record in split}


def list_cache_entries(cache_root, kind):
    return {path.name for path in (cache_root / kind).iterdir() if path.is_dir()}


def backdate_files(directory, days):
    timestamp = time.time() - days * 24 * 3600
    for path in (directory, *directory.rglob("*")):
        os.utime(path, (timestamp, timestamp))


def start_python(code, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT_PREAMBLE + code, *map(str, arguments)], **options
    )


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return CsvDataset(tmp_path / "album")


@pytest.fixture
def copied_images(monkeypatch):
    """The content of every image that is copied into a pack."""
    contents, digest = [], hashing.hash_bytes

    def record_digest(content):
        contents.append(content)
        return digest(content)

    monkeypatch.setattr(packs, "hash_bytes", record_digest)
    return contents


def test_cache_reuses_packs_after_annotation_edits(source, cache_root, copied_images, monkeypatch):
    source.verify_images()
    before = list_cache_entries(cache_root, cache.PACKS_DIRECTORY)
    monkeypatch.delattr(packs, "_decode_size")
    source.write_labels(left=7)
    assert source.open_prepared().get_split("train")[0].boxes.tolist() == [[7, 5, 17, 35]]
    source.verify_images(split_seed=5)
    source.write_labels(image_indices=range(2))
    assert source.verify_images() == 2
    source.csv = source.directory / "saved as.csv"
    source.write_labels(left=9)
    assert source.verify_images() == IMAGE_COUNT
    assert (len(copied_images), list_cache_entries(cache_root, cache.PACKS_DIRECTORY)) == (
        IMAGE_COUNT,
        before,
    )


def test_cache_copies_only_new_and_modified_images(source, copied_images):
    source.verify_images()
    copied_images.clear()
    source.write_images([3, IMAGE_COUNT], seed=1)
    source.write_labels(image_indices=range(IMAGE_COUNT + 1))
    assert (source.verify_images(), len(copied_images)) == (IMAGE_COUNT + 1, 2)


def test_cache_retains_most_recently_used_label_sets_per_source(source, cache_root, tmp_path):
    def prepare_label_set(source, left):
        source.write_labels(left)
        name = source.open_prepared().samples_file.parents[1].name
        gc.collect()
        return name

    other = prepare_label_set(CsvDataset(tmp_path / "other"), 1)
    keys = [prepare_label_set(source, left) for left in (1, 2, 3, 4, 1, 5, 6)]
    assert list_cache_entries(cache_root, cache.LABELS_DIRECTORY) == {other, *keys[-4:]}


def test_cache_size_is_bounded_by_twice_the_image_count(source, cache_root):
    for iteration in range(1, 9):
        source.write_images(
            [(5 * iteration + offset) % IMAGE_COUNT for offset in range(5)], seed=iteration
        )
        source.verify_images()
        index_files = cache_root.glob("point_packs/*/*/metadata.json")
        assert (
            sum(index_file.read_text().count(".jpg") for index_file in index_files)
            <= 2 * IMAGE_COUNT
        )


def test_cache_evicts_packs_of_deleted_images(source, cache_root, tmp_path, monkeypatch):
    other = CsvDataset(tmp_path / "other")
    other.verify_images()
    source.verify_images()
    before = list_cache_entries(cache_root, cache.PACKS_DIRECTORY)
    shutil.rmtree(other.directory)
    for image_index in range(2, IMAGE_COUNT):
        (source.directory / f"{image_index}.jpg").unlink()
    source.write_labels(image_indices=range(2))
    # The two remaining images are copied without decoding.
    monkeypatch.delattr(packs, "_decode_size")
    assert source.verify_images() == 2
    assert (
        len(list_cache_entries(cache_root, cache.LABELS_DIRECTORY))
        == len(list_cache_entries(cache_root, cache.PACKS_DIRECTORY))
        == 1
    )
    assert not before & list_cache_entries(cache_root, cache.PACKS_DIRECTORY)


def test_cache_evicts_expired_entries_but_not_unrelated_datasets(source, cache_root, tmp_path):
    CsvDataset(tmp_path / "other").verify_images()
    expired = list_cache_entries(cache_root, cache.LABELS_DIRECTORY) | list_cache_entries(
        cache_root, cache.PACKS_DIRECTORY
    )
    unrelated = [cache_root / "mnist" / ("a" * 16), cache_root / "point_clouds" / ("a" * 16)]
    for directory in unrelated:
        (directory / "1.8.0").mkdir(parents=True)
        (directory / "1.8.0" / "records").write_text("")
    backdate_files(cache_root, days=31)
    source.verify_images()
    assert not expired & (
        list_cache_entries(cache_root, cache.LABELS_DIRECTORY)
        | list_cache_entries(cache_root, cache.PACKS_DIRECTORY)
    )
    assert all(directory.exists() for directory in unrelated)


@pytest.mark.slow
def test_cache_retains_packs_until_reader_process_exits(source, cache_root, tmp_path):
    """The reader process unpickles its split, as a Grain worker does."""
    (tmp_path / "split").write_bytes(pickle.dumps(source.open_prepared().get_split("train")))
    expected = source.open_prepared().get_split("train")[0].image
    gc.collect()
    locked_packs = list_cache_entries(cache_root, cache.PACKS_DIRECTORY)
    code = (
        "import pickle; split = pickle.load(open(sys.argv[1], 'rb')); print(flush=True); input()\n"
        "print(split[0].image.hex(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with start_python(code, tmp_path / "split", **pipes) as reader:
        reader.stdout.readline()
        backdate_files(cache_root, days=31)
        source.write_images(range(IMAGE_COUNT), seed=1)
        source.verify_images()
        print(file=reader.stdin, flush=True)
        assert reader.stdout.readline().strip() == expected.hex()
        reader.kill()
    source.verify_images(split_seed=1)
    assert not locked_packs & list_cache_entries(cache_root, cache.PACKS_DIRECTORY)


def test_cache_retains_packs_of_dataset_open_in_same_process(source):
    first = source.open_prepared()
    expected = {file.name: file.read_bytes() for file in source.directory.glob("*.jpg")}
    source.write_images(range(IMAGE_COUNT), seed=1)
    source.verify_images()
    assert read_images(first) == expected


@pytest.mark.slow
def test_concurrent_preparations_copy_each_image_once(source, cache_root):
    other = source.directory / "other.csv"
    other.write_text(source.csv.read_text().replace(",30,", ",31,"))
    code = "list(open_dataset(sys.argv[1], quiet=True).get_split('train'))"
    processes = [start_python(code, csv) for csv in (source.csv, other)]
    source.verify_images()
    assert [process.wait() for process in processes] == [0, 0]
    assert (
        len(list_cache_entries(cache_root, cache.LABELS_DIRECTORY)),
        len(list_cache_entries(cache_root, cache.PACKS_DIRECTORY)),
    ) == (2, 1)


def test_open_dataset_reads_cached_dataset_while_write_lock_is_held(source, cache_root):
    source.verify_images()
    with cache.acquire_write_lock(cache_root):
        source.verify_images()


@pytest.mark.slow
def test_preparation_reuses_completed_packs_after_sigkill(source, cache_root, copied_images):
    code = f"""
import os
from data_pipelines.datasets import builders, packs
packs._PACK_BYTES = 1
write = builders.PointPacks._download_and_prepare
def write_and_kill(self, **options):
    write(self, **options)
    if len(os.listdir({str(cache_root / cache.PACKS_DIRECTORY)!r})) == 4:
        os.kill(os.getpid(), {signal.SIGKILL:d})
builders.PointPacks._download_and_prepare = write_and_kill
open_dataset(sys.argv[1])"""
    assert start_python(code, source.csv).wait() == -signal.SIGKILL
    assert list(cache_root.rglob("incomplete*"))
    assert (source.verify_images(), len(copied_images)) == (IMAGE_COUNT, IMAGE_COUNT - 3)
    assert not list(cache_root.rglob("incomplete*"))


@pytest.mark.parametrize("kind", [cache.LABELS_DIRECTORY, cache.PACKS_DIRECTORY])
def test_cache_rebuilds_manually_deleted_directory(source, cache_root, kind):
    source.verify_images()
    shutil.rmtree(cache_root / kind)
    assert source.verify_images() == IMAGE_COUNT


def test_preparation_rejects_invalid_box_before_copying_images(source, copied_images):
    source.write_labels(left=500)
    with pytest.raises(PhotoError, match="lies outside"):
        source.open_prepared()
    assert not copied_images
