import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sweep
from sweep.columns.schema import POINTS
from sweep.core.errors import UsageError
from tests.report.histories import night
from tests.report.runs import point, save

EXAMPLE = Path(__file__).parents[2] / "results/example"


def test_runs_of_two_releases_make_one_table_in_order_of_time(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "b")
    save(tmp_path / "a", night(9000, [point(axes={"args.x": "1"})]))
    (tmp_path / "latest").symlink_to("a")
    table = sweep.read_results(tmp_path / "*", tmp_path / "b/points.parquet")
    assert table.column_names == ["run", *POINTS.names]
    assert table["run"].to_pylist() == ["b"] * 5 + ["a"]
    assert table["axes"].to_pylist() == [None] * 5 + [[("args.x", "1")]]


def test_runs_with_one_name_are_told_apart_and_superseded_rows_stay_out(tmp_path):
    for folder in ("mon/run", "tue/run", "tue/run/superseded"):
        save(tmp_path / folder, night(0, [point()]))
    assert sweep.read_results(f"{tmp_path}/**/points.parquet")["run"].to_pylist() == ["mon/run", "tue/run"]


def test_a_folder_without_results_is_never_passed_over_in_silence(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="not a results directory"):
        sweep.read_results(tmp_path / "empty")
    with pytest.warns(UserWarning, match="empty was left out"):
        assert len(sweep.read_results(EXAMPLE, tmp_path / "empty")) == 5


def test_importing_the_package_does_not_import_arrow():
    program = "import sys, sweep; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
