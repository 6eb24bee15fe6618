//! What an application needs beside replies: plans, cancelling, logits, its own device, and its memory back.

use std::sync::mpsc;

use emberline::{Cancel, Error, Event, Progress, wgpu};

use crate::library::{builder, complete, finish, greedy};
use crate::support::*;

#[test]
fn a_plan_is_what_the_load_then_does() {
    let builder = builder(RELU).hot_ratio(0.5).threads(1).on_progress(|_| panic!("a plan loads nothing"));
    let plan = builder.plan().unwrap();
    let model = builder.on_progress(|_| ()).load().unwrap();
    assert_eq!((plan.selector, plan.context, plan.vram_bytes), ("classifier", 64, 0));
    assert_eq!((plan.host_bytes, plan.hot_ratio), (model.plan().host_bytes, model.plan().hot_ratio));
    assert!(matches!(crate::library::builder(DENSE).ram_budget(1).plan(), Err(Error::Budget { memory: "RAM", .. })));
}

#[test]
fn a_load_is_cancelled_at_its_next_report() {
    let (cancel, (sender, reports)) = (Cancel::new(), mpsc::channel());
    let load = builder(RELU).cancel(cancel.clone()).on_progress(move |progress| {
        if let Progress::Load { done: 1.., .. } = progress {
            sender.send(()).unwrap();
            cancel.cancel();
        }
    });
    assert!(matches!(load.load(), Err(Error::Cancelled)));
    assert_eq!(reports.try_iter().count(), 1);
}

#[test]
fn a_prompt_is_cancelled_within_a_chunk_and_keeps_what_it_computed() {
    let (cancel, (sender, reports)) = (Cancel::new(), mpsc::channel());
    let mut options = greedy(1);
    options.cancel = Some(cancel.clone());
    let report = move |progress: Progress| {
        if let Progress::Prompt { done, total, .. } = progress {
            sender.send((done, total)).unwrap();
            cancel.cancel();
        }
    };
    let model = builder(DENSE).context(2048).on_progress(report).load().unwrap();
    let prompt = "7".repeat(600);
    let events: Vec<_> = model.session().unwrap().complete(&prompt, &options).unwrap().collect();
    assert!(matches!(events[..], [Err(Error::Cancelled)]), "{events:?}");
    let [(done, total)] = reports.try_iter().collect::<Vec<_>>()[..] else { panic!("another chunk was computed") };
    assert!(done < total);
    assert_eq!(complete(&model, &prompt, &greedy(1)).2.cached_tokens, done);
}

#[test]
fn no_token_is_written_after_a_cancel() {
    let model = builder(DENSE).load().unwrap();
    let (mut session, mut options, cancel) = (model.session().unwrap(), greedy(20), Cancel::new());
    options.cancel = Some(cancel.clone());
    let mut reply = session.complete(PROMPT, &options).unwrap();
    assert_eq!(reply.next().unwrap().unwrap(), Event::Text(",".into()));
    cancel.cancel();
    assert!(matches!(reply.collect::<Vec<_>>()[..], [Err(Error::Cancelled)]));
    assert_eq!(session.tokens().len(), model.tokenize(PROMPT).unwrap().len() + 1);
    assert_eq!(finish(session.resume(&greedy(COMPLETION_TOKENS - 1)).unwrap()).0, COMPLETION[1..]);
}

#[test]
fn raw_logits_decode_as_a_reply_does() {
    let model = builder(DENSE).load().unwrap();
    let mut session = model.session().unwrap();
    let (mut next, mut text) = (model.tokenize(PROMPT).unwrap(), Vec::new());
    for _ in 0..COMPLETION_TOKENS {
        let logits = session.feed(&next).unwrap();
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
        text.extend_from_slice(model.token_bytes(best));
        next = vec![best];
    }
    assert_eq!(text, COMPLETION.as_bytes());

    let held = session.tokens().to_vec();
    assert!(matches!(session.feed(&[u32::MAX]), Err(Error::InvalidInput(_))));
    assert!(matches!(session.feed(&[5; 64]), Err(Error::ContextFull { context: 64, .. })));
    assert_eq!(session.tokens(), held);
    assert!(matches!(model.session().unwrap().feed(&[]), Err(Error::InvalidInput(_))));
}

#[test]
fn a_rewound_session_agrees_with_a_fresh_one() {
    let model = builder(DENSE).load().unwrap();
    let mut session = model.session().unwrap();
    let tokens = model.tokenize(PROMPT).unwrap();
    let fresh = session.feed(&tokens).unwrap().to_vec();
    session.rewind(5);
    session.feed(&[9, 9, 9]).unwrap();
    session.rewind(5);
    let again = session.feed(&tokens[5..]).unwrap();
    let worst = again.iter().zip(&fresh).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(worst < 1e-3, "{worst}");
    let (text, _, statistics) = finish(session.resume(&greedy(COMPLETION_TOKENS)).unwrap());
    assert_eq!((text.as_str(), statistics.cached_tokens), (COMPLETION, tokens.len() - 1));
}

#[test]
fn activity_counts_the_neurons_that_each_layer_ran() {
    let model = builder(RELU).hot_ratio(0.5).load().unwrap();
    complete(&model, PROMPT, &greedy(5));
    let activity = model.activity();
    assert_eq!((activity.tokens, activity.layers.len()), (4, 4));
    for layer in &activity.layers {
        assert_eq!(layer.hot + layer.cold, 1792);
        assert!(layer.hot_ran <= layer.hot as f64 && layer.cold_ran <= layer.cold as f64, "{layer:?}");
        assert!((10.0..900.0).contains(&(layer.hot_ran + layer.cold_ran)), "{layer:?}");
    }
    assert!(activity.lane_bytes_per_token.iter().any(|&(lane, bytes)| lane == "cpu" && bytes > 0.0));
    assert_eq!(model.activity().tokens, 0);
}

/// With WebGPU's default limits.
pub fn open_device() -> Option<(wgpu::Adapter, wgpu::Device, wgpu::Queue)> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    let Ok(adapter) = pollster::block_on(wgpu::Instance::new(descriptor).request_adapter(&Default::default())) else {
        assert!(std::env::var_os("CI").is_none(), "no GPU adapter: install mesa-vulkan-drivers");
        eprintln!("SKIPPED: no GPU adapter, not even a software one");
        return None;
    };
    let opened = adapter.request_device(&Default::default());
    let (device, queue) = pollster::block_on(opened).unwrap();
    Some((adapter, device, queue))
}

#[test]
fn a_model_on_the_applications_device_gives_back_its_memory_and_reports_a_loss() {
    let Some((adapter, device, queue)) = open_device() else { return };
    let allocated = || device.generate_allocator_report().map(|report| report.total_allocated_bytes);
    let builder = builder(DENSE).threads(1).hot_ratio(0.5).wgpu_device(&adapter, &device, &queue);
    // wgpu's own first upload.
    queue.submit([]);
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    let before = allocated();
    let model = builder.clone().load().unwrap();
    assert!(!model.plan().lanes.contains(&"direct"));
    assert_eq!(complete(&model, PROMPT, &greedy(COMPLETION_TOKENS)).0, COMPLETION);
    assert!(before.is_none() || allocated() > before.map(|bytes| bytes + 500_000));
    drop(model);
    assert_eq!(allocated(), before);

    let model = builder.load().unwrap();
    device.destroy();
    for _ in 0..2 {
        let events: Vec<_> = model.session().unwrap().complete(PROMPT, &greedy(2)).unwrap().collect();
        assert!(matches!(events[..], [Err(Error::Device(_))]), "{events:?}");
    }
    assert!(matches!(model.check_device(), Err(Error::Device(_))));
}
