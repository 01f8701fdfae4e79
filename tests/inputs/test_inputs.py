"""Users' input files, in every format and variation, and what must be refused."""

import itertools
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxreduce import InputError
from onnxreduce._core.files import write_npz
from onnxreduce._core.options import Options
from onnxreduce._inputs import formats
from onnxreduce._inputs.samples import input_paths, load_samples

X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
IDS = np.array([3, 1, 2], np.int64)
CLEAN = {"x": X, "ids": IDS}


def taking(**inputs):
    """A model with these inputs, each an example value or an (element type, shape) pair."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        if isinstance(v, np.ndarray)
        else helper.make_tensor_value_info(name, *v)
        for name, v in inputs.items()
    ]
    return helper.make_model(helper.make_graph([], "g", declared, []))


MODEL = taking(**CLEAN)


def load(inputs, model=MODEL, **options):
    return load_samples(model, inputs, Options(**options)).feeds


def assert_same(samples, *expected):
    assert len(samples) == len(expected)
    for sample, wanted in zip(samples, expected, strict=True):
        assert list(sample) == list(wanted)
        for name, value in wanted.items():
            np.testing.assert_array_equal(sample[name], value, strict=True)
            assert sample[name].flags.c_contiguous and sample[name].dtype.isnative


def refusal(inputs, model=MODEL, **options):
    with pytest.raises(InputError) as caught:
        load(inputs, model, **options)
    return str(caught.value)


def save_data_set(folder, sample, named=True):
    folder.mkdir(parents=True)
    for number, (name, value) in enumerate(sample.items()):
        tensor = numpy_helper.from_array(value, name if named else None)
        onnx.save_tensor(tensor, folder / f"input_{number}.pb")
    onnx.save_tensor(numpy_helper.from_array(X), folder / "output_0.pb")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "Mes Données, v2"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "sample",
    [
        CLEAN,
        {"ids": IDS, "x": X},
        {"x": X.astype(np.float64), "ids": IDS.astype(np.int32)},
        {"x": X.astype(np.float16), "ids": IDS.astype(np.float64)},
        {"x": np.asfortranarray(X), "ids": IDS.astype(np.uint8)},
        {"x": X.astype(">f4"), "ids": IDS.astype(">i8")},
        {"arr_0": X, "arr_1": IDS},
    ],
)
def test_variations_of_an_npz_read_as_the_clean_file(folder, save, sample):
    with (folder / "Entrée 1.NPZ").open("wb") as file:
        save(file, **sample)
    assert_same(load(folder / "Entrée 1.NPZ"), CLEAN)


@pytest.mark.parametrize("name", ["file", "input:0", "/a/b", "x.npy", "arr_1", "größe", "a,b"])
def test_any_name_is_a_name(folder, name):
    model, sample = taking(**{name: X}), {name: X}
    write_npz(folder / "in.npz", sample)
    (folder / "in.json").write_text(json.dumps({name: X.tolist()}, ensure_ascii=False), "utf-8")
    X.tofile("x.bin")
    for inputs in ("in.npz", "in.json", f"{name}:x.bin", f"'{name}':{folder / 'x.bin'}"):
        assert_same(load(inputs, model), sample)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_json_as_windows_saves_it(folder, encoding):
    text = json.dumps({"x": X.tolist(), "ids": IDS.tolist()}, indent=1).replace("\n", "\r\n")
    for name, content, count in (("one.json", text, 1), ("two.txt", f"[{text},{text}]", 2)):
        (folder / name).write_bytes(content.encode(encoding))
        assert_same(load(name), *[CLEAN] * count)


def test_a_lone_array_is_for_the_only_input(folder):
    np.save("x.npy", X)
    X.tofile("x.bin")
    (folder / "x.json").write_text(json.dumps(X.tolist()))
    onnx.save_tensor(numpy_helper.from_array(X), "x.pb")
    files = ["x.npy", "x.bin", "x.json", "x.pb"]
    assert_same(load(files, taking(x=X)), *[{"x": X}] * 4)
    assert "takes 2 inputs, 'x', 'ids', but x.npy holds 1 unnamed" in refusal("x.npy")


def test_pairs_make_one_sample():
    X.tofile("x.bin")
    np.save("ids.npy", IDS)
    assert_same(load("x:x.bin,ids:ids.npy"), CLEAN)
    assert_same(load(["ids:ids.npy", "x:x.bin"]), CLEAN)
    assert [path.name for path in input_paths("x:x.bin,ids:ids.npy")] == ["x.bin", "ids.npy"]
    assert "gives 'x' twice" in refusal("x:x.bin,x:x.bin")
    assert "ids:gone.bin do not exist" in refusal("x:x.bin,ids:gone.bin")


def test_raw_bytes_need_a_shape_and_must_fill_it():
    model = taking(x=(TensorProto.FLOAT, ["n", 3]))
    X.tofile("x.bin")
    assert "--input-shapes" in refusal("x:x.bin", model)
    assert_same(load("x:x.bin", model, input_shapes={"x": [2, 3]}), {"x": X})
    message = refusal("x:x.bin", model, input_shapes={"x": [4, 3]})
    assert "'x' must be float32 [n, 3]" in message and "24 bytes, where [4, 3] takes 48" in message


@pytest.mark.parametrize("named", [True, False])
def test_data_sets_of_the_zoo_come_in_numerical_order(folder, named):
    samples = [{"x": X + number, "ids": IDS} for number in range(11)]
    for number, sample in enumerate(samples):
        save_data_set(folder / f"test_data_set_{number}", sample, named)
    assert_same(load(folder), *samples)
    assert_same(load("test_data_set_10"), samples[10])


def test_a_name_in_a_data_set_outranks_its_number(folder):
    save_data_set(folder / "swapped", {"b": X + 1, "a": X})
    assert_same(load("swapped", taking(a=X, b=X)), {"a": X, "b": X + 1})
    assert "lacks 'c' and has 'b'" in refusal("swapped", taking(a=X, c=X))


def test_folders_of_arrays(folder):
    np.save("x.npy", X)
    np.save("ids.npy", IDS)
    assert_same(load(folder), CLEAN)
    np.savez("1.npz", **CLEAN)
    assert "mixes .npy and .npz" in refusal(folder)
    (folder / "empty").mkdir()
    assert "holds no inputs" in refusal("empty")


def test_unnamed_arrays_that_could_be_swapped_are_refused():
    np.savez("in.npz", IDS, np.ones(3, np.int64))
    assert "'ids' and 'mask' would fit either way" in refusal("in.npz", taking(ids=IDS, mask=IDS))


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"x": X}, ["'x', 'ids'", "lacks 'ids'"]),
        ({"x": X, "idz": IDS}, ["Should 'idz' be 'ids'?"]),
        ({"X": X, "ids": IDS}, ["lacks 'x' and has 'X'"]),
        ({**CLEAN, "label": 1}, ["has 'label'"]),
        ({"x": X.T, "ids": IDS}, ["'x' must be float32 [2, 3]", "[3, 2]"]),
        ({"x": X.ravel(), "ids": IDS}, ["'x'", "[6]"]),
        ({"x": X.astype(float) * 1e300, "ids": IDS}, ["'x'", "2.5e+299 at [0, 1]", "inf"]),
        ({"x": X + 1j, "ids": IDS}, ["'x'", "complex"]),
        ({"x": np.full((2, 3), 2**24 + 1), "ids": IDS}, ["'x'", "16777217"]),
        ({"x": X, "ids": [1, 2.5, 3]}, ["'ids' must be int64 [3]", "2.5 at [1]"]),
        ({"x": X, "ids": [1, np.nan, 3]}, ["'ids'", "nan"]),
        ({"x": X, "ids": np.array([1, 2, 2**63], np.uint64)}, ["'ids'", str(2**63)]),
        ({"x": X, "ids": [1, 2, 2**70]}, ["'ids'", str(2**70)]),
        ({"x": X, "ids": [1.0, 2, 2**53 + 1]}, ["'ids'", "too large for a float"]),
        ({"x": X, "ids": [1, None, 3]}, ["'ids'", "None"]),
        ({"x": X, "ids": ["1", "2", "3"]}, ["'ids'", "text"]),
        ({"x": [[1, 2, 3], [4]], "ids": IDS}, ["'x'", "no array"]),
    ],
)
def test_a_lossy_or_ambiguous_sample_is_refused_by_name(sample, words):
    message = refusal(sample)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("element", "value"),
    [
        (TensorProto.INT32, 2**31),
        (TensorProto.UINT8, -1),
        (TensorProto.UINT64, -1),
        (TensorProto.BOOL, 2),
        (TensorProto.INT4, 8),
        (TensorProto.FLOAT16, 70000.0),
        (TensorProto.FLOAT8E4M3FN, 1000.0),
        (TensorProto.FLOAT4E2M1, 100.0),
        (TensorProto.BFLOAT16, np.uint16(0x3F80)),
        (TensorProto.STRING, 1),
    ],
)
def test_a_value_that_the_type_cannot_hold_is_refused(element, value):
    assert "'v' must be" in refusal({"v": np.array([value])}, taking(v=(element, [1])))


def test_types_that_numpy_cannot_save_survive_a_file(folder):
    sample = {
        "half": X.astype(ml_dtypes.bfloat16),
        "words": np.array(["a", "é"], object),
        "flag": np.array(True),
        "none": np.zeros((0, 3), np.float32),
    }
    write_npz(folder / "ours.npz", sample)
    np.savez("theirs.npz", **{**sample, "words": np.array([b"a", "é".encode()]), "flag": 1})
    assert_same(load(["ours.npz", "theirs.npz"], taking(**sample)), sample, sample)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled(folder):
    trap = np.array([Trap()], object)
    np.save("a.npy", trap)
    np.savez("b.npz", x=trap)
    (folder / "c.pkl").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("d.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))
    (folder / "e.json").write_text('{"x": {"tensor": "AAAA", "polygraphy_class": "Tensor"}}')
    for name in ("a.npy", "b.npz", "c.pkl", "d.pt", "e.json"):
        assert "pickled" in refusal(name)
    assert not (folder / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.npz", b"", "empty"),
        ("a.npz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.npz", b"PK\x03\x04 and no more", "truncated"),
        ("a.csv", b"1,2,3", "none of .npz"),
        ("a.pb", b"\xff\xff", "damaged"),
        ("a.json", b'{"x": [1,\n,]}', "line 2"),
        ("a.json", b'{"x": 1, "x": 2}', "'x' twice"),
        ("a.json", b'{"x": 1e999}', "too large"),
        ("a.json", b'{"\xe9": 1}', "UTF-8"),
        ("a.json", b"[]", "no sample"),
        pytest.param("a.json", b"[" * 100_000, "nest too deeply", id="deep"),
    ],
)
def test_a_broken_file_gets_its_reason(folder, name, content, words):
    (folder / name).write_bytes(content)
    assert words in refusal(name)


def test_no_damage_to_a_file_gives_a_traceback(folder):
    np.savez_compressed("in.npz", x=X)
    np.save("in.npy", X)
    onnx.save_tensor(numpy_helper.from_array(X, "x"), "in.pb")
    refused = 0
    for path in map(folder.joinpath, ("in.npz", "in.npy", "in.pb")):
        data = path.read_bytes()
        for at in range(len(data)):
            for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]):
                path.write_bytes(damaged)
                try:
                    load(path, taking(x=X))
                except InputError:
                    refused += 1
    assert refused > 500


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_an_archive_is_read_or_called_damaged_however_it_is_compressed(folder, method):
    np.save("x.npy", X)
    try:
        with zipfile.ZipFile("in.npz", "w", getattr(zipfile, f"ZIP_{method}")) as archive:
            archive.write("x.npy")
    except (AttributeError, RuntimeError):
        pytest.skip(f"this Python has no {method}")
    np.testing.assert_array_equal(formats.read_samples(folder / "in.npz")[0].values["x"], X)

    data = bytearray((folder / "in.npz").read_bytes())
    stream = data.index(b"x.npy") + len("x.npy")
    data[stream + 4 : stream + 20] = b"\xff" * 16
    (folder / "in.npz").write_bytes(data)
    assert "damaged" in refusal("in.npz") and "Save it again" in refusal("in.npz")


def test_sizes_are_weighed_before_anything_is_allocated(folder, monkeypatch):
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "too few bytes" in refusal("huge.npy")
    assert "limit is 16 GiB" in refusal(None, taking(x=(TensorProto.FLOAT, [10**6, 10**6])))

    with zipfile.ZipFile("bomb.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = 17 << 30
    monkeypatch.delattr(formats, "_npy")
    assert "limit is 16 GiB" in refusal("bomb.npz")


def test_samples_from_python_are_copied_as_they_come():
    def reusing_one_buffer():
        buffer = X.copy()
        for _ in range(2):
            yield {"x": buffer, "ids": IDS}
            buffer += 1

    assert_same(load(reusing_one_buffer()), CLEAN, {"x": X + 1, "ids": IDS})
    assert "dict from name to array" in refusal(X)
    assert "Sample 1 of the inputs must be a dict" in refusal([X, IDS])


def test_endless_samples_need_a_count():
    assert "--iterations" in refusal(itertools.repeat(CLEAN))
    assert_same(load(itertools.repeat(CLEAN), iterations=2), CLEAN, CLEAN)


def test_a_data_loader_script(folder):
    (folder / "neighbour_of_the_loader.py").write_text(f"IDS = {IDS.tolist()}")
    (folder / "loader.py").write_text(
        "from neighbour_of_the_loader import IDS\n"
        "def load_data():\n"
        f"    yield {{'x': {X.tolist()}, 'ids': IDS}}\n"
        "def broken():\n"
        "    yield 1 / 0\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit\n"
    )
    assert_same(load(None, data_loader_script=folder / "loader.py"), CLEAN)
    assert "line 5: ZeroDivisionError" in refusal(None, data_loader_script="loader.py:broken")
    assert "no function other()" in refusal(None, data_loader_script="loader.py:other")
    assert "does not exist" in refusal(None, data_loader_script="gone.py")
    assert "not both" in refusal(CLEAN, data_loader_script="loader.py")


def test_random_samples_follow_seed_range_and_count():
    model = taking(x=(TensorProto.FLOAT, [200]), ids=(TensorProto.INT32, [200]))
    options = {"val_range": {"": [-3, -2], "ids": [5, 7]}, "iterations": 2, "seed": 1}
    first, second = load(None, model, **options)
    assert_same(load(None, model, **options), first, second)
    assert -3 <= first["x"].min() < -2.9 and -2.1 < first["x"].max() <= -2
    assert set(first["ids"]) == {5, 6, 7}
    assert (first["x"] != second["x"]).any()
    assert (first["x"] != load(None, model, **{**options, "seed": 2})[0]["x"]).any()
    assert "names 'y'" in refusal(None, model, val_range={"y": [0, 1]})
    assert "'ids', which is int32" in refusal(None, model, val_range=[0, 2**40])
    assert "'ids', which is int32" in refusal(None, model, val_range=[0.1, 0.9])


@pytest.mark.parametrize("val_range", [None, [1, 1]])
@pytest.mark.parametrize("element", sorted(helper.get_all_tensor_dtypes()))
def test_every_type_can_be_generated_and_read_back(folder, element, val_range):
    model = taking(scalar=(element, []), vector=(element, [4]))
    (sample,) = load(None, model, val_range=val_range)
    assert sample["scalar"].dtype == helper.tensor_dtype_to_np_dtype(element)
    write_npz(folder / "in.npz", sample)
    assert_same(load("in.npz", model), sample)


def test_random_shapes_keep_to_the_profile():
    model = taking(x=(TensorProto.FLOAT, ["n", 3]))
    (sample,) = load(None, model, min_shapes={"x": [4, 3]}, max_shapes={"x": [8, 3]})
    assert sample["x"].shape == (8, 3)
    assert "outside its profile" in refusal({"x": X}, model, min_shapes={"x": [4, 3]})
    assert "gives 'x' [4, 4]" in refusal(None, model, max_shapes={"x": [4, 4]})


def test_tensorrt_is_not_blamed_for_one_dimension_with_two_sizes():
    model = taking(a=(TensorProto.FLOAT, ["n", 3]), b=(TensorProto.FLOAT, ["n", 3]))
    assert "2 for 'a' and 1 for 'b'" in refusal({"a": X, "b": X[:1]}, model)
    assert "--max-shapes" in refusal({"a": X, "b": X}, model, max_shapes={"a": [8, 3]})
    assert load({"a": X, "b": X[:1]}, model, target="onnxruntime")
