use super::client::Ask;
use super::world::{World, roomy};
use crate::SchedulerConfig;
use lorabay_types::SpeculativeConfig;

fn world(limits: SchedulerConfig) -> World {
    let speculation = SpeculativeConfig { num_speculative_tokens: 8, step_overhead_tokens: 100 };
    World::with_sizes(SchedulerConfig { speculation, ..limits }, &[])
}

fn foreseen(count: usize) -> Ask {
    Ask { mispredicts: Some(0), ..Ask::new(None, &[1], count) }
}

#[test]
fn a_right_prediction_saves_most_steps() {
    for (steps_in_flight, mask_ticks) in [(1, None), (2, None), (2, Some(0))] {
        let mut world = world(SchedulerConfig { steps_in_flight, ..roomy() });
        world.ask(Ask { mask_ticks, ..foreseen(90) });
        world.finish();
        assert!(world.tick < 20 && world.clients[0].accepted > 70, "{}", world.tick);
    }
}

#[test]
fn drafts_take_no_token_from_a_prompt() {
    let first_token = |ask| {
        let mut world = world(SchedulerConfig { max_num_batched_tokens: 8, ..roomy() });
        world.ask(ask);
        (0..3).for_each(|_| world.advance());
        let other = world.send(None, &[2; 70], 1);
        world.finish();
        world.clients[other].first_token_at
    };
    assert_eq!(first_token(foreseen(200)), first_token(Ask::new(None, &[1], 200)));
}

#[test]
fn a_small_gain_leaves_two_steps_in_flight() {
    let mut world = world(SchedulerConfig { steps_in_flight: 2, ..roomy() });
    (0..8).for_each(|token| _ = world.send(None, &[token % 4; 3][..1 + token as usize / 4], 400));
    (0..200).for_each(|_| world.advance());
    let doubles = (0..100).filter(|_| {
        world.advance();
        world.steps.len() == 2
    });
    assert!(doubles.count() > 90);
}
