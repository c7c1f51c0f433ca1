//! Failures and fairness in a shared engine.

use std::collections::HashMap;
use std::sync::Arc;

use super::toys::{Faults, PANIC, POISON, answer, engine, greedy};
use crate::backend::cpu::Cpu;
use crate::engine::{Caller, Config, Delta, FinishReason, Options, Pace, Scope, SharedEngine};

/// One request's deltas, joined.
#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    last: Delta,
    was_warned: bool,
}

impl Answer {
    fn error(&self) -> Option<String> {
        match &self.last.finish {
            Some(FinishReason::Error(failure)) => Some(failure.error.to_string()),
            _ => None,
        }
    }
}

fn read_all(caller: &Caller<Cpu>, ids: &[u64]) -> Vec<Answer> {
    let mut answers: HashMap<u64, Answer> = HashMap::new();
    while caller.has_unfinished().unwrap() {
        caller.wait_for_deltas(std::time::Duration::ZERO, None).unwrap();
        for delta in caller.take().unwrap() {
            let answer = answers.entry(delta.request).or_default();
            answer.tokens.extend(&delta.tokens);
            answer.was_warned |= delta.drafter_error.is_some();
            answer.last = delta;
        }
    }
    ids.iter().map(|id| answers.remove(id).unwrap()).collect()
}

fn run(shared: &SharedEngine<Cpu>, prompts: Vec<(Vec<u32>, Options)>) -> Vec<Answer> {
    let caller = shared.caller(Pace::Ahead).unwrap();
    read_all(&caller, &caller.add(prompts).unwrap())
}

#[test]
fn a_recurrent_target_and_a_drafter_of_tokens_keep_in_step_through_rejections_and_preemptions() {
    let shared = SharedEngine::new(engine(Faults::default(), Config { kv_cache_bytes: 8, ..Config::default() }));
    let answers = run(&shared, (0..6).map(|first| (vec![first], greedy(200))).collect());
    for (first, found) in (0..).zip(answers) {
        assert_eq!(found.tokens, answer(&[first], 200));
        let stats = found.last.stats;
        assert!(stats.accepted > stats.rounds && stats.accepted < stats.verified, "{stats:?}");
    }
    assert!(shared.inspect(None, |engine| engine.usage().preemptions).unwrap() > 0);
}

#[test]
fn a_thousand_streams_and_a_bulk_caller_get_their_own_text_despite_faults_everywhere() {
    let faults =
        Faults { forward_period: 53, propose_period: 7, extend_period: 11, most_pages: Some(48), ..Faults::default() };
    let shared = SharedEngine::new(engine(faults, Config::default()));
    let mut random = fastrand::Rng::with_seed(0);
    let mut prompt = || Vec::from_iter((0..random.usize(1..40)).map(|_| random.u32(..POISON)));
    let mut prompts = Vec::from_iter((0..6000).map(|_| prompt()));
    let guilty = [
        (1234, vec![POISON], "the poison token"),
        (2345, vec![PANIC], "the panic token"),
        (3456, vec![0; 2000], "out of memory"),
        (5500, vec![1, POISON], "the poison token"),
    ];
    guilty.iter().for_each(|(index, prompt, _)| prompts[*index] = prompt.clone());

    let mut callers = Vec::new();
    for own in std::iter::once(&prompts[..5000]).chain(prompts[5000..].chunks(1)) {
        let caller = shared.caller(Pace::OnDemand).unwrap();
        let ids = caller.add(own.iter().map(|prompt| (prompt.clone(), greedy(20))).collect()).unwrap();
        callers.push((caller, ids));
    }
    let streamed: Vec<_> = callers[1..].iter().flat_map(|(caller, ids)| read_all(caller, ids)).collect();
    let left = shared.inspect(None, |engine| engine.usage().waiting).unwrap();
    assert!(left > 4500, "the streams waited for {} of the bulk caller's prompts", 5000 - left);

    let answers: Vec<_> = read_all(&callers[0].0, &callers[0].1).into_iter().chain(streamed).collect();
    for (index, (found, prompt)) in answers.iter().zip(&prompts).enumerate() {
        match guilty.iter().find(|(guilty, ..)| *guilty == index) {
            Some((.., cause)) => assert!(found.error().unwrap().contains(cause), "{:?}", found.error()),
            None => assert_eq!((&found.tokens, found.error()), (&answer(prompt, 20), None), "request {index}"),
        }
    }
    let usage = shared.inspect(None, |engine| engine.usage()).unwrap();
    assert!(usage.drafter_failures > 100 && usage.pages_in_use == 0, "{usage:?}");
}

#[test]
fn conversations_get_their_own_text_from_snapshots_that_come_and_go_among_faults() {
    let faults =
        Faults { forward_period: 31, keep_period: 97, extend_period: 41, reuses_prefixes: true, ..Faults::default() };
    let shared =
        SharedEngine::new(engine(faults, Config { kv_cache_bytes: 200, max_context: Some(512), ..Config::default() }));
    let (mut random, mut texts, mut failures) = (fastrand::Rng::with_seed(1), vec![vec![1; 70]], 0);
    for _ in 0..150 {
        let mut prompt = || {
            let earlier = &texts[random.usize(texts.len().saturating_sub(12)..texts.len())];
            let kept = earlier.len().saturating_sub(random.usize(..3) * 30).min(random.usize(200..400));
            [&earlier[..kept], &[random.u32(..POISON); 3]].concat()
        };
        let prompts = Vec::from_iter((0..8).map(|_| prompt()));
        let answers = run(&shared, prompts.iter().map(|prompt| (prompt.clone(), greedy(50))).collect());
        for (prompt, found) in prompts.into_iter().zip(answers) {
            // A state that could not be settled ends its request, whose text so far is right all the same.
            assert_eq!(found.tokens, answer(&prompt, if found.error().is_some() { found.tokens.len() } else { 50 }));
            failures += usize::from(found.error().is_some());
            texts.push([prompt, found.tokens].concat());
        }
    }
    let usage = shared.inspect(None, |engine| engine.usage()).unwrap();
    assert!(failures > 0 && usage.reused_tokens > 50_000 && usage.state_bytes + usage.max_pages <= 200, "{usage:?}");
}

#[test]
fn snapshots_give_way_when_the_device_has_less_memory_than_the_budget() {
    let faults = Faults { most_snapshots: Some(1), reuses_prefixes: true, ..Faults::default() };
    let shared = SharedEngine::new(engine(faults, Config::default()));
    for first in 0..3 {
        let [found] = &run(&shared, vec![(vec![first; 70], greedy(80))])[..] else { panic!() };
        assert_eq!((&found.tokens, found.error()), (&answer(&[first; 70], 80), None));
    }
}

#[test]
fn a_drafter_that_cannot_extend_costs_drafts_and_does_not_overwrite_a_stop() {
    let shared = SharedEngine::new(engine(Faults { extend_period: 1, ..Faults::default() }, Config::default()));
    let stops = Options { stop_when: Some(Box::new(|_| Ok(true))), ..greedy(9) };
    let [stopped, long] = &run(&shared, vec![(vec![1], stops), (vec![2], greedy(9))])[..] else { panic!() };
    assert!(matches!(stopped.last.finish, Some(FinishReason::Stop)));
    assert_eq!((&long.tokens, long.last.stats.drafted, long.was_warned), (&answer(&[2], 9), 0, true));
}

#[test]
fn the_engine_goes_on_after_a_panic_outside_the_models() {
    let shared = SharedEngine::new(engine(Faults::default(), Config::default()));
    let panics = Options { stop_when: Some(Box::new(|_| std::panic::resume_unwind(Box::new("a bug")))), ..greedy(9) };
    assert!(run(&shared, vec![(vec![1], panics)])[0].error().unwrap().contains("a bug"));
    assert_eq!(run(&shared, vec![(vec![1], greedy(9))])[0].tokens, answer(&[1], 9));
}

#[test]
fn a_scope_that_cannot_be_entered_fails_only_its_own_callers() {
    struct Broken;
    impl Scope for Broken {
        fn key(&self) -> u64 {
            1
        }

        fn enter(&self, _: &mut (dyn FnMut() + Send)) -> crate::Result<()> {
            Err(crate::Error::Device("no such stream".into()))
        }
    }
    let shared = SharedEngine::new(engine(Faults::default(), Config::default()));
    let broken = shared.caller(Pace::OnDemand).unwrap();
    broken.set_scope(Arc::new(Broken)).unwrap();
    let ids = broken.add(vec![(vec![1], greedy(9))]).unwrap();
    assert_eq!(run(&shared, vec![(vec![2], greedy(9))])[0].tokens, answer(&[2], 9));
    assert_eq!(read_all(&broken, &ids)[0].error().unwrap(), "no such stream");
}
