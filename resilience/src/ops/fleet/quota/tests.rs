use std::sync::Arc;

use super::*;
use crate::base::key::HashedKey;
use crate::mechanism::fixtures::{alone, assert_near, at, ms};
use crate::mechanism::keyed::Keyed;
use crate::mechanism::rate_limit::Tokens;
use crate::options::{Entry, Group, Input, Options, Origin};

/// A new link to a quota of 100 a second and a burst of 40, which four instances share.
fn link(key: Option<&str>) -> QuotaLink {
    let mut options = Options::default();
    for (inner, input) in [("rate", Input::Whole(100)), ("burst", Input::Whole(40)), ("shared", Input::Flag(true))] {
        options.add(Entry { word: "rate_limit", inner: Some(inner), input }, &Origin::BuiltIn, &[]).unwrap();
    }
    options.fill(Group::RateLimit, &Options::default());
    let keyed = Arc::new(Keyed::<RateLimiter>::new("api".into(), &options, &Arc::default()));
    keyed.unkeyed.share_among(4);
    keyed.list_keys(true);
    key.into_iter().for_each(|key| drop(keyed.choose(HashedKey::new(key, &mut None), false, 10)));
    let subject = Subject { key: keyed.take_new_keys().pop(), keyed };
    QuotaLink::new(subject, None, &Instance { prefix: "app".into(), expected: 4, member: 1 })
}

/// One that was answered at time 0, and has had no call.
fn member(key: Option<&str>) -> QuotaLink {
    let answered = Answered::none(at(0), 0, 20.0, at(0));
    QuotaLink { standing: Standing::Member, rate: 100.0, burst: 40.0, measured: at(0), answered, ..link(key) }
}

const NAME: Option<&str> = None;
const KEY: Option<&str> = Some("tenant");

const IDLE: Usage = Usage {
    rate: 100.0,
    burst: 40.0,
    share: 0.25,
    level: 10.0,
    in_sync: Some(true),
    pool: 40.0,
    first_stock: 10.0,
    unit: 1,
    spent: 0,
    spent_ago: ms(0),
    refused: 0,
    queued: 0,
    hint: ms(0),
};

#[test]
fn demand_follows_what_is_spent_refused_and_queued_up_to_twice_what_a_second_could_give() {
    alone(|| {
        let after = |millis, usage| {
            let mut link = QuotaLink { demand: 50.0, ..member(NAME) };
            link.measure(&usage, at(millis));
            (link.demand, link.last_call == at(millis))
        };
        let towards = |sample: f64, seconds: f64| sample + (50.0 - sample) * (-seconds / 0.4).exp();
        for ((demand, is_call), expected, expects_call) in [
            (after(400, Usage { spent: 4, refused: 3, queued: 5, ..IDLE }), towards(30.0, 0.4), true),
            (after(1, Usage { spent: -4, ..IDLE }), towards(0.0, 0.2), false),
            (after(400, Usage { refused: 1_000_000, ..IDLE }), towards(280.0, 0.4), true),
        ] {
            assert_near(demand, expected);
            assert_eq!(is_call, expects_call);
        }
    });
}

#[test]
fn new_settings_are_news_until_the_next_answer() {
    alone(|| {
        let mut link = member(NAME);
        let states = [(100.0, 60), (50.0, 2), (25.0, 0), (25.0, 0)].map(|(rate, spent)| {
            link.measure(&Usage { rate, spent, ..IDLE }, at(0));
            (link.answered.is_outdated, link.untold())
        });
        assert_eq!(states, [(false, 60), (true, 32), (true, 16), (true, 16)]);
    });
}

#[test]
fn a_name_is_due_while_it_is_busy_or_has_spending_to_tell_and_otherwise_for_its_heartbeat() {
    alone(|| {
        assert_eq!([2_299, 2_300].map(|millis| member(NAME).is_due(&IDLE, at(millis))), [false, true]);
        let after_call =
            |millis| QuotaLink { last_call: at(0).before(ms(millis)), ..member(NAME) }.is_due(&IDLE, at(0));
        assert_eq!([3_499, 3_500].map(after_call), [true, false]);
        assert!(QuotaLink { spent: 1, ..member(NAME) }.is_due(&IDLE, at(0)));
    });
}

#[test]
fn a_shortage_a_hint_or_a_lack_of_answers_is_pressing() {
    alone(|| {
        for key in [NAME, KEY] {
            let mut link = member(key);
            for usage in [Usage { refused: 1, ..IDLE }, Usage { queued: 1, ..IDLE }, Usage { hint: ms(1), ..IDLE }] {
                assert!(link.is_due(&usage, at(0)));
            }
            let is_due = |level, millis| link.is_due(&Usage { level, unit: 50, ..IDLE }, at(millis));
            assert_eq!([is_due(49.0, 124), is_due(49.0, 125), is_due(50.0, 125)], [false, true, false]);

            link.answered.pause_ends = at(500);
            assert_eq!([400, 401].map(|hint| link.is_due(&Usage { hint: ms(hint), ..IDLE }, at(100))), [false, true]);
            link.answered.is_outdated = true;
            assert!(link.is_due(&IDLE, at(0)));
            assert!(QuotaLink { standing: Standing::Alone, ..member(key) }.is_due(&IDLE, at(0)));
        }
    });
}

#[test]
fn a_key_tells_its_spending_after_two_seconds_or_once_its_stock_is_low() {
    alone(|| {
        let is_due = |spent, demand, stock, millis| {
            let mut link = QuotaLink { spent, demand, last_call: at(0), ..member(KEY) };
            link.answered.stock = stock;
            link.is_due(&IDLE, at(millis))
        };
        assert_eq!([is_due(1, 20.0, 20.0, 1_999), is_due(0, 90.0, 90.0, 3_000)], [false, false]);
        assert_eq!([is_due(1, 21.0, 0.0, 0), is_due(1, 0.0, 21.0, 0), is_due(1, 0.0, 0.0, 2_000)], [true; 3]);

        let mut short = QuotaLink { last_call: at(0), ..member(KEY) };
        short.answered.is_short = true;
        assert_eq!([3_499, 3_500].map(|millis| short.is_due(&IDLE, at(millis))), [true, false]);
    });
}

#[test]
fn only_a_key_rests_and_only_after_six_idle_seconds() {
    alone(|| {
        let idle = |key| QuotaLink { last_call: at(0), spent: 2, ..member(key) };
        let (key, slow) = (idle(KEY), Usage { rate: 0.5, ..IDLE });
        assert!(!idle(NAME).rests(&slow, at(6_000)) && !key.rests(&slow, at(5_999)));
        assert!(key.rests(&Usage { in_sync: None, ..slow }, at(0)) && key.rests(&slow, at(6_000)));
        // It goes on refilling in real time.
        assert!(key.limit.usage().unwrap().level >= 20.0 + 3.0 - 2.0);
    });
}

#[test]
fn a_key_that_is_alone_forgets_its_spending_once_the_bucket_would_have_made_up_for_it() {
    alone(|| {
        let must_leave = |standing, spent, millis| {
            QuotaLink { standing, spent, last_call: at(0), ..member(KEY) }.must_leave(&IDLE, at(millis))
        };
        assert!(!must_leave(Standing::Alone, 600, 6_000) && !must_leave(Standing::Outside, 0, 0));
        assert!(must_leave(Standing::Alone, 601, 6_000) && must_leave(Standing::Alone, 0, 5_999));
        assert!(must_leave(Standing::Member, 0, 9_000) && must_leave(Standing::Outside, 1, 9_000));
        let hinted = Usage { hint: ms(1), ..IDLE };
        assert!(QuotaLink { standing: Standing::Outside, ..member(KEY) }.must_leave(&hinted, at(0)));
    });
}

fn answer(tokens: f64, keep: f64, share: f64) -> Value {
    let numbers = [tokens, keep, share, 0.05, 7.0, 30.0].map(Value::Double);
    Value::Array(numbers.into_iter().chain([9, 0, 1].map(Value::Int)).collect())
}

fn take(link: &QuotaLink, cost: u32) -> Tokens {
    link.limit.take(cost, Default::default(), || None, None)
}

#[test]
fn a_report_is_by_the_millisecond_and_says_how_long_the_instance_was_away() {
    alone(|| {
        let mut link = member(NAME);
        assert!(matches!([take(&link, 4), take(&link, 40)], [Tokens::Taken, Tokens::Refused(_)]));
        let report = link.request(at(400), false).unwrap();
        assert_eq!(
            ["rate", "spent", "stuck", "away", "leaves"].map(|name| report.number(name)),
            [0.1, 4.0, 1.0, 400.0, 0.0]
        );
        assert_near(report.number("demand"), link.demand / 1_000.0);

        link.follow(answer(0.0, 100.0, 0.5)).unwrap();
        let report = link.request(clock::now() + ms(100), true).unwrap();
        assert_eq!(["acknowledged", "stuck", "away", "born"].map(|name| report.number(name)), [4.0, 0.0, 0.0, 9.0]);
    });
}

#[test]
fn an_answer_tops_the_stock_up_and_one_that_cuts_it_has_to_be_told_again() {
    alone(|| {
        for (keep, is_outdated) in [(15.0, false), (12.0, true)] {
            let mut link = link(NAME);
            link.request(clock::now(), false).unwrap();
            link.follow(answer(5.0, keep, 0.5)).unwrap();
            assert_eq!((link.limit.usage().unwrap().level, link.answered.is_outdated), (keep, is_outdated));
            assert!(link.is_in_sync() && link.answered.is_short);
            let wait = ms(20 * (40 - keep as u64));
            assert!(matches!(take(&link, 40), Tokens::Refused(Some(told)) if told == wait));

            link.go_alone();
            assert_eq!((link.is_in_sync(), link.limit.usage().unwrap().in_sync), (false, Some(false)));
        }
    });
}

#[test]
fn an_answer_that_is_out_of_range_is_refused() {
    alone(|| {
        for answer in [answer(f64::INFINITY, 1.0, 0.5), answer(1.0, 1.0, 0.0), answer(1.0, 1.0, 1.0)] {
            assert!(link(NAME).follow(answer).is_err());
        }
    });
}

#[test]
fn a_key_is_at_rest_once_it_has_left_with_nothing_untold() {
    alone(|| {
        assert!(link(KEY).is_at_rest() && link(KEY).request(clock::now(), true).is_none());
        assert!(!QuotaLink { spent: 1, ..link(KEY) }.is_at_rest() && !link(NAME).is_at_rest());

        let mut key = member(KEY);
        assert!(!key.is_at_rest());
        assert_eq!(key.request(at(0), false).unwrap().number("leaves"), 1.0);
        key.follow(answer(0.0, 0.0, 0.5)).unwrap();
        assert!(key.is_at_rest());
    });
}
