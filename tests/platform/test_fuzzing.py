import subprocess
import sys
from pathlib import Path


def test_schemathesis_finds_no_server_error(platform, run, checkpoints, tmp_path):
    run.log_checkpoint(checkpoints / "checkpoint0000.pth")
    run.metrics()
    # Known ids, so that requests get past the 404s. Deletions would take the data away.
    (tmp_path / "schemathesis.toml").write_text(
        f"[parameters]\nrun_id = {run.id}\ndataset_id = 1\njob_id = 1\n"
    )
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{platform.url}/openapi.json",
    ]
    command += ["--header", f"Authorization: Bearer {platform.token}", "--exclude-method", "DELETE"]
    command += ["--checks", "not_a_server_error", "--phases", "coverage,fuzzing"]
    command += ["--max-examples", "5", "--seed", "0", "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + platform.api.log.read_text()[-3000:]
    assert "Unexpected error" not in platform.api.log.read_text()
    assert platform.sql("SELECT count(*) FROM events")[0][0] > 20, "many requests should succeed"
