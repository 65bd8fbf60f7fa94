"""Parquet columns of types that Awkward lacks."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distrag

PRICE = pa.decimal128(5, 2)
LACKING = {
    "decimal128": pa.array([1, 2], PRICE),
    "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int32())),
    "string_view": pa.array(["a", "b"], pa.string_view()),
    "uuid": pa.array([bytes(16)] * 2, pa.uuid()),
    "fixed_size_list": pa.array([[1], [2]], pa.list_(PRICE, 1)),
}


@pytest.mark.parametrize("kind", LACKING)
def test_the_type_is_named_and_the_other_columns_are_read(tmp_path, kind):
    pq.write_table(pa.table({"before": [1, 2], "odd": LACKING[kind], "after": [[3.5], []]}), tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match=f"odd: Awkward has no type for .*{kind}"):
        events = distrag.read(tmp_path / "a.parquet")
    assert events.compute().tolist() == [{"before": 1, "after": [3.5]}, {"before": 2, "after": []}]


def test_a_record_keeps_its_other_members(tmp_path):
    items = pa.array([[{"price": 1, "n": 2}], None], pa.list_(pa.struct([("price", PRICE), ("n", pa.int8())])))
    pq.write_table(pa.table({"items": items}), tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match=r"items\.price: Awkward has no type"):
        assert distrag.read(tmp_path / "a.parquet").compute().tolist() == [{"items": [{"n": 2}]}, {"items": None}]


def test_of_two_columns_with_one_name_the_first_is_read(tmp_path):
    pq.write_table(pa.table([[1], [2.5], [3]], ["x", "x", "y"]), tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="an earlier column has the same name"):
        assert distrag.read(tmp_path / "a.parquet").compute().tolist() == [{"x": 1, "y": 3}]


@pytest.mark.parametrize("name", ["price", ""])
def test_a_file_with_no_other_column_is_not_called_damaged(tmp_path, name):
    pq.write_table(pa.table({name: LACKING["decimal128"]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=rf"a\.parquet has no column that can be read \({name}: .* decimal128"):
        distrag.read(tmp_path / "a.parquet")


def test_an_encrypted_file_is_not_called_damaged(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PARE" + bytes(range(100)) + b"PARE")
    with pytest.raises(ValueError, match=r"a\.parquet uses a feature that is not supported.*encrypted"):
        distrag.read(tmp_path / "a.parquet")
