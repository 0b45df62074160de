from benchmarks.scenario import SUBJECT_NAME
from benchmarks.scenarios.kills import measure_under_kills


def test_aiogram_bot_answers_every_update_once_across_ten_kills(tmp_path):
    metrics = measure_under_kills(SUBJECT_NAME, 1000, tmp_path)
    assert metrics == {"kills": 10, "answered once": 1000, "duplicated": 0, "lost": 0, "held": 0}
