"""Tests of seed, measured and operator verdicts, and of the profile file."""

import pytest

from anvil.config.sections.quality import WORK_CLASSES
from anvil.quality import profile
from anvil.quality.profile import Measurement, ProfileError, QualityProfile
from tests.quality.configs import make_config

CONFIG = make_config()
THINKING_CONFIG = make_config('[router.alias_options."llm.fast"]\nthinking = true')


def make_measurement(alias="llm.fast", work_class="planning", verdict="allow", score=0.9):
    return Measurement(
        alias=alias,
        work_class=work_class,
        verdict=verdict,
        fingerprint="abc",
        options_digest=profile.compute_options_digest(CONFIG, alias),
        score=score,
        sample_count=40,
        measured_at="2027-01-04T00:00:00Z",
    )


def get_seed_verdicts(config, alias):
    return {
        name: QualityProfile().get_effective_verdict(config, alias, name, None).verdict
        for name in WORK_CLASSES
    }


def test_seeds_depend_on_the_position_in_the_ladder():
    assert get_seed_verdicts(CONFIG, "llm.fast") == {
        "planning": "deny",
        "multi-file-refactor": "deny",
        "long-context": "deny",
        "review": "allow-with-verify",
        "quick-edit": "allow",
        "chat": "allow",
    }
    assert get_seed_verdicts(CONFIG, "llm.heavy") == dict.fromkeys(WORK_CLASSES, "allow") | {
        "planning": "deny",
        "multi-file-refactor": "allow-with-verify",
    }
    assert set(get_seed_verdicts(CONFIG, "llm.cloud").values()) == {"allow"}


def test_a_single_local_rung_gets_the_seeds_of_a_larger_rung():
    single_rung_config = make_config(ladder='[quality]\nladder = ["llm.fast", "llm.cloud"]\n')
    expected = get_seed_verdicts(CONFIG, "llm.heavy")
    assert get_seed_verdicts(single_rung_config, "llm.fast") == expected


def test_a_seed_has_no_score():
    effective_verdict = QualityProfile().get_effective_verdict(CONFIG, "llm.fast", "chat", "abc")
    assert (effective_verdict.source, effective_verdict.score) == ("seeded", None)


@pytest.mark.parametrize(
    ("verdict", "stale_verdict"),
    [("allow", "allow-with-verify"), ("allow-with-verify", "allow-with-verify"), ("deny", "deny")],
)
@pytest.mark.parametrize(
    ("config", "fingerprint"), [(CONFIG, "other"), (CONFIG, None), (THINKING_CONFIG, "abc")]
)
def test_a_measurement_is_stale_once_the_fingerprint_or_options_differ(
    verdict, stale_verdict, config, fingerprint
):
    quality_profile = QualityProfile([make_measurement(verdict=verdict)])
    fresh = quality_profile.get_effective_verdict(CONFIG, "llm.fast", "planning", "abc")
    assert (fresh.verdict, fresh.source, fresh.score) == (verdict, "measured", 0.9)
    stale = quality_profile.get_effective_verdict(config, "llm.fast", "planning", fingerprint)
    assert (stale.verdict, stale.source, stale.score) == (stale_verdict, "stale", None)


def test_an_operator_verdict_overrides_a_measurement():
    config = make_config('[quality.verdicts."llm.fast"]\nplanning = "deny"')
    effective_verdict = QualityProfile([make_measurement()]).get_effective_verdict(
        config, "llm.fast", "planning", "abc"
    )
    assert (effective_verdict.verdict, effective_verdict.source) == ("deny", "operator")


def test_a_later_measurement_replaces_only_that_of_its_alias_and_work_class():
    old = QualityProfile([make_measurement(), make_measurement(work_class="chat", verdict="deny")])
    merged = QualityProfile([*old.measurements, make_measurement(verdict="deny", score=0.1)])
    assert [row.verdict for row in merged.measurements] == ["deny", "deny"]
    assert merged.get_effective_verdict(CONFIG, "llm.fast", "long-context", "abc").verdict == "deny"


def test_the_file_round_trips_with_a_byte_order_mark_and_crlf(tmp_path):
    path = profile.get_profile_path(tmp_path)
    assert profile.load_profile(path).measurements == ()
    profile.save_profile(QualityProfile([make_measurement()]), path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert profile.load_profile(path).measurements == (make_measurement(),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 2, "rows": []}', "has format 2"),
        (b"{", "not a quality profile"),
        (b"\xff", "not a quality profile"),
        (profile.encode_profile(QualityProfile([make_measurement(verdict="maybe")])), "maybe"),
        (profile.encode_profile(QualityProfile([make_measurement(score=7)])), "score"),
    ],
)
def test_the_error_for_an_invalid_file_names_the_cause(content, cause):
    with pytest.raises(ProfileError, match=cause):
        profile.decode_profile(content)
