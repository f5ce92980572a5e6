import json
import shutil
from pathlib import Path

from yolo_jax.cli import main


def test_a_runs_model_is_scored_on_the_images_that_the_run_held_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/1-held-out", tmp_path / "copy"))
    (run,), held_out = Path("runs").iterdir(), json.loads(Path("expected.json").read_text())["held out"]

    def scored_images(*flags):
        assert main(["eval", f"--weights={run}", "--data=data", "--score=0", "--coco-json=results.json", *flags]) == 0
        return {each["image_id"] for each in json.loads(Path("results.json").read_text())}

    assert scored_images() == scored_images("--split=held-out") == {int(Path(name).stem) for name in held_out}
    assert "too small to mean much" in capsys.readouterr().err
    assert len(scored_images("--split=train")) == len(list(Path("data").glob("*.jpg")))
