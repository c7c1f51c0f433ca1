//! The engine on a simulated clock, and its page pool.

use crate::backend::PAGE;
use crate::backend::cpu::Cpu;
use crate::backend::sampling::Sampling;
use crate::engine::*;
use crate::schedule::Terms;

/// What each round drafted, verified and took.
struct Run(Vec<(Stats, f64)>);

impl Run {
    /// `accepted` says how many of the 7 drafts at a position are right. Every confidence is 0.8.
    fn new(
        cost: &CostTable,
        replay: Replay,
        policy: &str,
        users: usize,
        tokens: usize,
        mut accepted: impl FnMut(usize) -> usize,
    ) -> Self {
        let block = |position| Recorded {
            position,
            confidence: vec![0.8; 7],
            matched: vec![0; 7],
            drafted: 7,
            accepted: accepted(position),
        };
        let config = Config { policy: policy.parse().unwrap(), ..Config::default() };
        let traces = vec![(0..tokens).map(block).collect()];
        let mut engine = Engine::simulated(&Cpu::new(Some(1)).unwrap(), cost.clone(), traces, replay, config).unwrap();
        for _ in 0..users {
            let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
            let options = Options { sampling, max_tokens: tokens, ..Options::default() };
            engine.add(engine.factory().request(CallerId::default(), vec![1], options).unwrap());
        }
        let (mut rounds, start) = (Vec::new(), engine.now());
        while !engine.is_idle() {
            rounds.push((engine.step().unwrap()[0].stats, engine.now() - start));
        }
        Self(rounds)
    }

    /// (rounds, drafted rounds, seconds) while the first request wrote these tokens.
    fn over(&self, tokens: std::ops::Range<usize>) -> (usize, usize, f64) {
        let [(from, start), (to, end)] =
            [tokens.start, tokens.end].map(|at| *self.0.iter().find(|(stats, _)| stats.emitted >= at).unwrap());
        (to.rounds - from.rounds, (to.drafted - from.drafted).div_ceil(7), end - start)
    }
}

/// Bound by memory up to 6 rows, and by arithmetic from there.
fn processor() -> CostTable {
    let terms = Terms { draft: 0.001, draft_per_request: 0.001, ..Terms::default() };
    CostTable::new(vec![1, 6, 600], &[100.0, 100.0, 1.0], terms).unwrap()
}

#[test]
fn drafts_are_verified_only_where_rows_are_cheap() {
    for policy in ["auto", "early-stop", "lagged"] {
        for (rate_at_64, verified) in [(100.0 / 64.0, 0), (100.0, 7)] {
            let cost = CostTable::new(vec![1, 64], &[100.0, rate_at_64], Terms::default()).unwrap();
            let run = Run::new(&cost, Replay::AtOnce, policy, 1, 100, |position| position % 7);
            assert_eq!(run.0[3].0.verified, 3 * verified, "{policy}");
        }
    }
}

#[test]
fn drafting_pauses_while_it_is_useless_and_then_resumes() {
    let accepted = |position| if (32..1000).contains(&position) { 0 } else { 7 };
    let [auto, plain] =
        [Replay::AtOnce, Replay::Never].map(|replay| Run::new(&processor(), replay, "auto", 1, 2000, accepted));
    let (rounds, drafted, seconds) = auto.over(150..1000);
    assert!(drafted * 20 < rounds, "{drafted} of {rounds}");
    assert!(seconds < 1.03 * plain.over(150..1000).2);
    let (rounds, drafted, seconds) = auto.over(1200..1900);
    assert_eq!(drafted, rounds);
    assert!(seconds < 0.25 * plain.over(1200..1900).2);
}

#[test]
fn auto_keeps_up_with_the_best_fixed_length_at_every_load() {
    for (replay, users) in [Replay::AtOnce, Replay::InSteps].into_iter().flat_map(|r| [1, 2, 4, 8, 32].map(|u| (r, u)))
    {
        let seconds = |replay, policy: &str| {
            let mut rng = fastrand::Rng::with_seed(0);
            Run::new(&processor(), replay, policy, users, 1000, |_| (0..7).take_while(|_| rng.f32() < 0.8).count())
                .over(0..990)
                .2
        };
        let fixed = (1..=7).map(|length| seconds(replay, &format!("fixed:{length}")));
        let share = fixed.fold(seconds(Replay::Never, "auto"), f64::min) / seconds(replay, "auto");
        assert!(share > 0.97, "{replay:?}, {users} users: {share}");
    }
}

#[test]
fn a_stepwise_drafter_stops_sooner_the_dearer_its_steps_are() {
    let drafts_a_round = |draft| {
        let cost = CostTable::new(vec![1, 600], &[100.0, 99.0], Terms { draft, ..Terms::default() }).unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        let run = Run::new(&cost, Replay::InSteps, "auto", 1, 2000, |_| (0..7).take_while(|_| rng.f32() < 0.8).count());
        let (stats, _) = run.0.last().unwrap();
        (stats.drafted as f64 / stats.rounds as f64).round()
    };
    // (1 + 0.8 + … + 0.8ⁿ) / (0.01 + n · draft) is largest at these n.
    assert_eq!([0.0005, 0.003, 0.006, 0.02].map(drafts_a_round), [7.0, 3.0, 1.0, 0.0]);
}

#[test]
fn prefixes_are_shared_then_kept_then_given_up() {
    let (mut pool, tokens) = (PagePool::new(3, 8), Vec::from_iter(0..3 * PAGE as u32));
    let mut first = Vec::new();
    assert!(pool.reserve(&mut first, tokens.len()));
    pool.publish(0, &first, &tokens[..2 * PAGE + 5]);
    let mut second = pool.adopt(0, &tokens);
    assert_eq!(second, first[..2]);
    assert!(pool.adopt(1, &tokens).is_empty(), "the same tokens under another salt");
    assert!(pool.adopt(0, &tokens[PAGE..]).is_empty(), "the same page after another prefix");
    assert!(!pool.reserve(&mut second, tokens.len()));

    pool.release(&mut first);
    assert_eq!(pool.in_use(), 2);
    pool.release(&mut second);
    assert!(pool.reserve(&mut first, 2 * PAGE));
    assert_eq!(pool.adopt(0, &tokens).len(), 1);
}

#[test]
fn a_page_that_was_computed_again_takes_the_place_of_its_idle_twin() {
    let (mut pool, tokens) = (PagePool::new(8, 2), Vec::from_iter(0..2 * PAGE as u32));
    for cells in [PAGE, 2 * PAGE] {
        let mut pages = Vec::new();
        assert!(pool.reserve(&mut pages, cells));
        pool.publish(0, &pages, &tokens[..cells]);
        pool.release(&mut pages);
    }
    let mut other = Vec::new();
    assert!(pool.reserve(&mut other, PAGE));
    pool.publish(1, &other, &tokens[..PAGE]);
    pool.release(&mut other);
    assert_eq!(pool.adopt(0, &tokens).len(), 1, "a prefix is forgotten from its end");
}
