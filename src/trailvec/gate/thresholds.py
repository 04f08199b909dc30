"""Every limit that the gate applies, with its unit and the reason for its value.

Unless a constant cites other evidence, its value was fixed by replaying valid and corrupted runs on simulated
logs and Online Retail. After a change, rerun `benchmarks/replay.py` and update the results in docs/gate.md.

A "fraction" is between 0 and 1, and a "ratio" is relative to the baseline that its docstring names.
"""

from datetime import timedelta

# Statistical significance

Z_SCORE = 3.0
"""Standard errors at which a difference in ranking or in whole-log coherence is significant."""
DAY_COHERENCE_Z_SCORE = 4
"""Standard errors required to reject a day's coherence. It limits false positives over 365 daily tests."""
VOLUME_Z_SCORE = 3.5
"""Standard deviations required to reject a day's session count. At 3, valid days of Online Retail fail."""

# The calendar

MAX_OUTLIER_DAY_RATIO = 0.1
"""Rows of a day at either end of a log, relative to a typical day's, below which its dates are outliers."""
MAX_OUTLIER_ROW_FRACTION = 0.1
"""Fraction of all rows that the outlier days at one end may hold, so that a lasting decline is kept."""
HOLIDAY_HISTORY_YEARS = 3
"""Earlier years in which low traffic on the same day makes low traffic expected."""
HOLIDAY_BASELINE_WEEKS = 4
"""Weeks on each side of a past day whose same weekday forms its baseline."""
MAX_HOLIDAY_ROW_RATIO = 0.5
"""Rows relative to that baseline, below which the past day had low traffic."""
MIN_CLOSURES = 3
"""Closures in the past year that make another of the same length normal. One or two may be outages."""
MAX_MISSING_DAY_AGE = 60
"""Days before the window's end within which an empty day is recorded, as a cutoff may be years too late."""
MAX_REJECTED_DAYS = 7
"""Rejected days in REJECTION_WINDOW after which low volume is the new baseline, so that runs pass again."""
REJECTION_WINDOW = timedelta(days=28)
"""The period in which MAX_REJECTED_DAYS are counted."""
FRESHNESS_HISTORY_DAYS = 28
"""Latest active days whose longest pause is normal for the feed. They include four weekends."""
MAX_FEED_DELAY = timedelta(days=1)
"""Time without events, beyond that pause, after which a feed is stale."""

# Baselines of a day

RECENT_DAYS = 14
"""Latest valid days with events against which a day's content is compared. Each weekday occurs twice."""
BASELINE_WEEKS = 4
"""Latest valid days on the same weekday whose median is a day's expected volume."""
MIN_DAILY_EVENTS = 50
"""Events below which sampling noise alone can change the composition of a day or of a log."""
MIN_BASELINE_SESSIONS = 8
"""Expected sessions per day below which sampling noise alone can empty a day."""

# Missing and truncated days

MIN_OUTAGE_FRACTION = 0.4
"""Fraction of the baseline's traffic that must fall in a day's longest gap for the gap to be an outage."""
MAX_OUTAGE_P_VALUE = 0.01
"""Probability of so long a gap among independent sessions, above which it may be sampling noise."""
MIN_EVENT_RATIO_WITH_OUTAGE = 0.75
"""Events relative to the baseline that a day with an outage must keep."""
MIN_EVENT_RATIO_OF_LAST_DAY = 0.5
"""The same ratio for the last day of a log without a cutoff, which may have been exported during that day."""
MIN_EVENT_RATIO = 0.3
"""Events relative to the baseline that any day must keep."""
EVENT_RATIO_Z_SCORE = 4
"""Poisson standard deviations of the session count that are always tolerated, which protects small logs."""
EVENT_RATIO_FLOOR = 0.1
"""The ratio below which that tolerance cannot lower MIN_EVENT_RATIO."""
MIN_RATIO_TO_SMALLEST_DAY = 0.75
"""Events relative to the smallest recent day's that always pass, so the end of a sale is not rejected."""
MIN_RETAINED_ROW_RATIO = 0.75
"""Rows that a day must keep, relative to those that the champion read for the same day."""
MIN_EXPORT_GAP_FRACTION = 0.15
"""Fraction of a day's traffic missing from the champion's last day that indicates an export at midday."""

# Low volume throughout a day

MAX_LOW_VOLUME_RATIO = 0.7
"""Sessions relative to the baseline, below which a day is low. Less loss barely changes a model."""
MAX_LOW_VOLUME_RATIO_TO_MINIMUM = 0.9
"""Sessions relative to the smallest baseline day's, below which a day can be low, unlike a sale's end."""
MAX_ADJACENT_DAYS = 2
"""Low days on each side whose z-scores are pooled with a day's own."""
MAX_HISTORY_GAP = timedelta(days=7)
"""A longer gap between valid days starts a new baseline. Online Retail reopens in January at half volume."""
VOLUME_HISTORY_DAYS = 56
"""Valid days over which the variation of the session count is measured."""
MIN_VOLUME_SAMPLE_SIZE = 5
"""Days, or changes from week to week, required to measure that variation."""

# Composition of a day or of the whole log

MAX_DUPLICATE_INCREASE = 0.25
"""Increase in the fraction of duplicate rows over the baseline. Logging every row twice adds 0.5."""
MAX_EVENT_MIX_DISTANCE = 0.3
"""Total variation distance between the distribution of event types and the nearest baseline's."""
MIN_EXPECTED_EVENTS_OF_TYPE = 30
"""Expected events of one type from which its absence from a day cannot be sampling noise."""
MAX_SESSION_SHRINKAGE = 3
"""Factor by which the mean number of events after a session's first may fall below the lowest baseline."""
MAX_SESSION_GROWTH = 5
"""Factor by which that number may exceed the highest baseline's mean session length."""
MIN_DAILY_SESSIONS = 30
"""Sessions per day below which their mean length and their top item are too noisy to check."""
MAX_TOP_ITEM_SESSION_FRACTION = 0.5
"""Fraction of a day's sessions that one item may always be in."""
MAX_TOP_ITEM_RATIO = 2
"""Sessions with the top item, relative to those with the second item or with any recent day's top item."""
MIN_LOG_EVENT_RATIO = 0.5
"""Events of the whole log, relative to the champion's events in the same window."""

# Item ids. The limits for aliases and replacement were chosen on Online Retail, REES46 and Ta-Feng.

MIN_SHARED_EVENT_FRACTION = 0.2
"""Fraction of events on items that both logs hold, below which they are unrelated logs."""
DEFAULT_SEEN_FRACTION = 0.5
"""Baseline fraction of events on previously seen items, where no recent day has measured one."""
MIN_KNOWN_FRACTION_RATIO = 0.25
"""A day's fraction of events on known items, relative to the baseline, below which its ids may be foreign."""
MIN_KNOWN_EVENT_RATIO = 0.5
"""Events on known items, relative to the baseline, from which such a day is a launch and passes."""
MIN_ALIAS_FRACTION = 0.01
"""Fraction of events on aliases. Lower-casing for 40% of Online Retail's users changes only 3%."""
MIN_ALIAS_FRACTION_OF_EXCESS = 0.5
"""Fraction of the excess events on new ids that must be on aliases. In a launch, few ids match."""
MIN_ALIASED_IDS = 10
"""Known ids that must have an alias, so that one new product cannot match by coincidence."""
MIN_ALIAS_GROWTH = 3
"""Factor over the recent days' median alias fraction, since numeric ids are prefixes by coincidence."""
MIN_EXCESS_NEW_FRACTION = 0.1
"""Fraction of events on new ids, above the recent days' median, from which their sessions are examined."""
MIN_ASSORTATIVITY = 0.65
"""0 is random mixing with known ids, 1 is none. REES46 has 0.2, and 0.7 to 0.9 with replaced ids."""
MIN_DIVERSITY_RATIO = 0.5
"""Distinct new ids relative to distinct known ids, in equally many events. Replaced ids give 1 or more."""
CATALOG_DIVERSITY_RATIO = 0.8
"""The same ratio, from which the new ids are as varied as the whole catalogue."""
MIN_ID_CHANGE_SESSIONS = 5
"""Sessions required to estimate the assortativity or the fraction of returning users."""
MIN_USER_AGE = timedelta(days=7)
"""Age from which a user counts as returning, so that a new market is still new on its second day."""
MAX_NEW_AUDIENCE_RATIO = 0.25
"""Returning users' fraction of the sessions on new ids, relative to the other sessions, in a new market."""
MIN_REJECTED_ID_FRACTION = 0.1
"""Fraction of the events on new ids whose id a rejected day holds too, from which that error continues."""
GROWTH_Z_SCORE = 2
"""Standard deviations above the baseline at which a day has additional traffic."""

# Coherence. Shuffling a fraction f of the items leaves a ratio of (1 - f) ** 2.

MIN_DAY_COHERENCE_RATIO = 0.7
"""A day's coherence relative to the recent days'. It corresponds to shuffling 16% of the items."""
MIN_SAME_PERIOD_COHERENCE_RATIO = 0.8
"""A log's coherence relative to the reference's, over overlapping periods. It corresponds to 11%."""
MIN_OTHER_PERIOD_COHERENCE_RATIO = 0.6
"""The same ratio over disjoint periods, and for repeat coherence. It corresponds to 23%."""
MIN_CROSS_COHERENCE_RATIO = 0.4
"""Coherence of a log's pairs in the reference's sessions, relative to the reference's held-out pairs."""
MIN_FILTERED_CROSS_COHERENCE_RATIO = 0.2
"""The same ratio when a row filter has changed, which legitimately changes the sessions."""
MIN_COHERENCE_SESSIONS = 15
"""Sessions with a pair that are required to estimate coherence."""
COHERENCE_BASELINE_DAYS = 10
"""Latest valid days whose coherence forms a day's baseline."""
MIN_COHERENCE_BASELINE_DAYS = 3
"""Days required to estimate that baseline and its variation."""
MIN_PROMOTION_RATIO = 2
"""An item's fraction of a day's pairs, relative to the recent days', from which a sale may promote it."""
MIN_PROMOTION_FRACTION = 0.005
"""Fraction of the day's pairs that a promoted item must also be in."""
MIN_PROMOTION_PAIRS = 20
"""Pairs that a promoted item must also be in, so that sampling noise does not promote rare items."""
MIN_RETAINED_SESSION_FRACTION = 0.95
"""Fraction of the reference's sessions that a log must hold unchanged to count as a superset of its log."""

# Model health and ranking

MIN_VECTOR_VARIANCE_RATIO = 1e-8
"""Total variance of the vectors relative to their mean squared norm, below which they have collapsed."""
MIN_VECTOR_SAMPLE_SIZE = 11
"""Vectors required to test for a collapse."""
MAX_LOSS_GROWTH = 2
"""Loss of the last epoch relative to the first's, above which training has diverged."""
MIN_GATE_CASES = 100
"""Cases required to compare two models. A hit rate's standard error is then at most 0.05."""
MAX_REFERENCE_CHAMPIONS = 30
"""The number of most recent former champions that may serve as a reference: a month of daily runs."""
MAX_GATE_CASES = 2000
"""Cases in one comparison, which bounds the gate's run time."""
REDUCED_GATE_CASES = 500
"""Cases for a refresh that retains the learned items' scores, whose paired differences vary little."""
MAX_NEW_ITEM_PAIRS = 100_000_000
"""Each case scores every catalogue item with no events. Once the holdout models have been compared, the final
model gets only as many cases as give this many pairs, but at least REDUCED_GATE_CASES."""
MIN_REFERENCE_TEST_CASES = 5 * MIN_GATE_CASES
"""Test cases of the reference from which a candidate that is too small to evaluate is rejected."""
MIN_ABSOLUTE_REGRESSION = 0.01
"""Absolute loss in a metric. Where hit rates are low, a smaller one is large only in relative terms."""
MIN_RECORDED_HIT_RATE_RATIO = 0.5
"""The champion's hit rate on another period of the new log, relative to its recorded hit rate."""

# The list audit

AUDIT_K = 10
"""Slots of each audited list. A required pair must be within them."""
FORBIDDEN_PAIR_K = 20
"""Slots in which a forbidden pair must not occur."""
AUDITED_ITEM_COUNT = 200
"""Most frequent items whose lists are audited, since users see those lists most often."""
RECENT_SESSION_FRACTION = 0.25
"""Fraction of the sessions, newest first, that measures recent demand."""
RARE_ITEM_EVENTS = 5
"""Events below which an item is rare."""
MAX_LOW_DEMAND_INCREASE = 0.25
"""Increase over the champion in the fraction of slots with rare items, or with inactive items."""
MIN_REACH_RATIO = 0.5
"""Recent events on recommendable items, relative to the champion's."""
MIN_FILLED_SLOT_RATIO = 0.75
"""Filled slots, relative to the champion's."""
MIN_DISTINCT_ITEM_RATIO = 0.25
"""Distinct items in the audited lists, relative to the champion's."""
MIN_ATTRIBUTE_RATIO = 0.75
"""Items with a value for a catalogue attribute, relative to the champion's."""
MIN_SURGE_EXPOSURE = 0.25
"""Fraction of the audited lists that an item must be in to have surged."""
MIN_SURGE_RATIO = 4
"""That fraction relative to the same item's under the champion, above which it has surged."""
MIN_SURGE_LISTS = 50
"""Audited lists required to test for surges."""
SURGE_EXEMPT_ITEMS = 50
"""The champion's most frequent items, which may enter any list when a ranker weights popularity more."""
MIN_SURGE_DEMAND = 0.03
"""Fraction of the users since the champion with an event on the item, from which demand explains a surge."""
MIN_RETURNING_USERS = 20
"""Returning users required to measure that demand on them alone. New accounts cost nothing to create."""
MIN_DEMAND_USERS = 5
"""Users with an event on the item, below which its demand counts as zero."""
