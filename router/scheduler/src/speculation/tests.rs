use super::history::{MAX_HISTORIES, MAX_TOKENS};
use super::*;
use fastrand::Rng;
use lorabay_types::SpeculativeConfig;
use lorabay_types::TenantId;

const SPECULATION: SpeculativeConfig =
    SpeculativeConfig { num_speculative_tokens: 16, step_overhead_tokens: 8 };

#[derive(Clone, Default)]
struct Case {
    prompt: Vec<u32>,
    prediction: Vec<u32>,
    output: Vec<u32>,
    num_other_requests: usize,
}

fn scope(tenant: &'static str, salt: &str, digest: &str) -> Scope {
    Scope { tenant: TenantId(Some(tenant)), salt: Some(salt.into()), digest: Some(digest.into()) }
}

fn default_scope() -> Scope {
    scope("a", "", "")
}

fn noise(seed: u64, count: usize, vocab_size: u32) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..vocab_size)).collect()
}

/// Returns the number of steps that the output takes, and of draft tokens that are sent.
fn run(histories: &mut Histories, scope: Scope, case: &Case) -> (usize, usize) {
    let mut drafter = Drafter::new(histories.get(scope), case.prediction.clone().into(), false);
    let mut tokens = case.prompt.clone();
    let mut draft_tokens = Vec::new().into_iter();
    let mut steps = 0;
    let mut sent = 0;
    for (num_generated, token) in case.output.iter().enumerate() {
        tokens.push(*token);
        drafter.follow(&tokens);
        if draft_tokens.next().is_none_or(|draft_token: DraftToken| draft_token.id != *token) {
            let room = (case.output.len() - num_generated).saturating_sub(2);
            let draft = SPECULATION.empty_draft(room, 1 + case.num_other_requests);
            draft_tokens = drafter.propose(&tokens, &[], draft).tokens.into_iter();
            steps += 1;
            sent += draft_tokens.len();
        }
    }
    (steps, sent)
}

#[test]
fn a_copy_is_found_again_after_each_edit() {
    let text = noise(1, 200, 100);
    let mut output = text.clone();
    output.splice(50..52, [500, 501, 502]);
    output.remove(120);
    let from_prompt = Case { prompt: text.clone(), output: output.clone(), ..Case::default() };
    for case in [from_prompt, Case { prediction: text, output, ..Case::default() }] {
        let (steps, _) = run(&mut Histories::default(), default_scope(), &case);
        assert!(steps < 40, "{steps}");
    }
}

#[test]
fn a_template_is_learned_and_its_variable_parts_are_not_drafted() {
    let response = |seed| {
        let blanks = noise(seed, 10, 100_000);
        // Each field ends alike, so only the order tells which comes next.
        let fields = (10..)
            .zip(blanks.chunks(2))
            .map(|(key, blank)| [&[1, key, key + 9, 2, 3], blank, &[4, 5]].concat());
        Case { output: fields.flatten().collect(), ..Case::default() }
    };
    let mut histories = Histories::default();
    // More than the history holds.
    let counts =
        Vec::from_iter((0..200).map(|seed| run(&mut histories, default_scope(), &response(seed))));
    let (steps, sent) = counts[199];
    assert!(counts[0].0 > 30 && steps <= 18 && sent <= 32, "{counts:?}");
}

#[test]
fn nothing_is_sent_for_an_unpredictable_adapter_or_a_full_batch() {
    let mut histories = Histories::default();
    let case = |seed| Case { output: noise(seed, 200, 50), ..Case::default() };
    let sent =
        Vec::from_iter((0..30).map(|seed| run(&mut histories, default_scope(), &case(seed)).1));
    assert!(sent[10..].iter().sum::<usize>() < 40, "{sent:?}");

    let copy = Case { prompt: noise(1, 50, 1000), output: noise(1, 50, 1000), ..Case::default() };
    let sent = |num_other_requests| {
        run(&mut <_>::default(), default_scope(), &Case { num_other_requests, ..copy.clone() }).1
    };
    assert!(sent(0) > 40 && sent(15) < 25 && sent(255) == 0, "{:?}", [0, 15, 255].map(sent));
}

#[test]
fn no_other_tenant_salt_or_adapter_gains_from_an_output() {
    let mut histories = Histories::default();
    let output = noise(1, 50, 100_000);
    let mut steps =
        |scope| run(&mut histories, scope, &Case { output: output.clone(), ..<_>::default() }).0;
    let scopes = [default_scope(), scope("b", "", ""), scope("a", "b", ""), scope("a", "", "b")];
    assert_eq!(scopes.map(&mut steps), [50; 4]);
    assert!(steps(default_scope()) < 15);
}

#[test]
fn histories_are_bounded_and_the_least_recently_used_goes() {
    let mut histories = Histories::default();
    let case = Case { output: noise(1, 3000, 1 << 20), ..<_>::default() };
    for _ in 0..5 {
        run(&mut histories, default_scope(), &case);
    }
    assert!((4 * MAX_TOKENS..4 * MAX_TOKENS + 1024).contains(&histories.bytes()));
    let mut steps_after = |tenant, salts: std::ops::Range<usize>| {
        salts.for_each(|salt| _ = histories.get(scope(tenant, &salt.to_string(), "")));
        assert!(histories.bytes() < MAX_HISTORIES * 1024);
        run(&mut histories, default_scope(), &case).0
    };
    assert!(steps_after("a", 0..MAX_HISTORIES - 1) < 300);
    assert!(steps_after("a", MAX_HISTORIES..MAX_HISTORIES + 9) < 300);
    assert!(steps_after("b", 0..MAX_HISTORIES + 9) < 300);
    assert_eq!(steps_after("a", 2 * MAX_HISTORIES..3 * MAX_HISTORIES), 3000);
}
