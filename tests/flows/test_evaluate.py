"""The commands evaluate, compare and tune."""

import tomllib
from pathlib import Path

import pytest
from commands import FAST_SETTINGS, get_day, list_runs, run_command, run_json_command, train

HIT_RATE = "hit_rate_at_20"


def test_evaluate_scores_only_events_after_training(champion):
    default = run_json_command("evaluate", "log")
    explicit = run_json_command("evaluate", "log", "--since", get_day(16))
    assert default["cases"] == explicit["cases"] > 1000
    assert default["metrics"][HIT_RATE] > default["metrics"][f"popularity.{HIT_RATE}"]
    assert "Give a later" in run_command("evaluate", "log", "--cutoff", get_day(10), status=2)
    assert len(run_json_command("versions")) == 1


def test_compare_uses_cases_unseen_by_every_model_and_reports_sizes(champion):
    newer = train(cutoff=get_day(19), dim=32)
    on_holdout = run_json_command("compare", 1, 2, "--max-cases", FAST_SETTINGS["max_cases"])
    assert on_holdout["cases"] == newer.metrics["test_cases"]
    assert on_holdout["rankers"]["v2"]["mrr_at_20"] == pytest.approx(newer.metrics["mrr_at_20"])
    small, large = on_holdout["models"]
    assert (small["dim"], large["dim"]) == (16, 32)
    assert small["bytes"] < large["bytes"]
    on_log = run_json_command("compare", 1, "champion", "--log", "log")
    assert on_log["cases"] == run_json_command("evaluate", "log", "--since", get_day(19))["cases"]
    assert "Quality against size" in run_command("compare", "--max-cases", 100)


def test_external_model_is_evaluated_on_the_same_cases_since_the_given_date(champion):
    run_json_command("export", "external.parquet")
    run_json_command("export", "top.csv", "-k", 20)
    message = run_command("evaluate", "log", "--model", "external.parquet", status=2)
    assert "When does the training data of external.parquet end?" in message

    stored = run_json_command("evaluate", "log")
    external = run_json_command("evaluate", "log", "--model", "external.parquet", "--since", get_day(16))
    assert external["cases"] == stored["cases"]
    assert external["differing_lists"]
    # A file of vectors has no ranker or counts, so only its recommendations and similar items are evaluated.
    missing_keys = stored["metrics"].keys() - external["metrics"].keys()
    missing_prefixes = {key.partition(".")[0] for key in missing_keys if "ids_only" not in key}
    assert missing_prefixes <= {"substitute", "complement", "rare_items", "rank", "trending"}
    assert external["metrics"][HIT_RATE] == pytest.approx(stored["metrics"][f"vectors.{HIT_RATE}"], abs=0.04)
    baseline_key = f"covisitation.{HIT_RATE}"
    assert external["metrics"][baseline_key] == pytest.approx(stored["metrics"][baseline_key], abs=0.04)

    comparison = run_json_command("compare", 1, "top.csv", "--log", "log", "--since", get_day(18))
    assert comparison["cases"] < stored["cases"]
    assert comparison["rankers"]["top.csv"][HIT_RATE] > 2 * comparison["rankers"]["popularity"][HIT_RATE]
    assert comparison["differences"]["top.csv"]["low"] < comparison["differences"]["top.csv"]["high"]
    assert "similar items differ most" in run_command("compare", 1, "external.parquet", "--since", get_day(1))


@pytest.mark.real_flows
def test_tune_logs_nested_trials_and_writes_a_new_settings_file(daily_log, counted_seconds):
    user_settings = 'log = "log"\ndim = 16\nepochs = 3\nholdout = 0.025\nmax_cases = 150\nthreads = 1\n'
    Path("trailvec.toml").write_text(user_settings)
    Path("trailvec.tuned.toml").write_text("# edited")
    flags = ["--budget", "7s", "--cutoff", get_day(30), "--notify", "https://127.0.0.1/S3CRET"]
    outcome = run_json_command("tune", *flags)
    tuned_settings = tomllib.loads(Path(outcome["settings_file"]).read_text())
    assert not {"cutoff", "notify"} & tuned_settings.keys()
    assert tuned_settings.items() >= outcome["best"].items()
    assert outcome["defaults_won"] == (outcome["best"] == outcome["trials"][0]["params"])
    assert Path("trailvec.toml").read_text() == user_settings
    assert Path("trailvec.tuned.toml").read_text() == "# edited"

    parent, *trials = list_runs()
    assert len(trials) == len(outcome["trials"]) > 1
    assert all(trial.data.tags["mlflow.parentRunId"] == parent.info.run_id for trial in trials)
    assert not any(HIT_RATE in trial.data.metrics for trial in trials)
    trained = run_json_command("train", "--config", outcome["settings_file"])
    assert trained["metrics"][HIT_RATE] == parent.data.metrics[HIT_RATE]
    assert "exists" in run_command("tune", "--output", "trailvec.toml", status=2)
