//! What an application needs of the library: owned replies, serde, and the model's facts.

use std::future::poll_fn;

use emberline::{CacheType, Error, Event, Message, OwnedReply, Role};
use serde_json::json;

use crate::library::{builder, finish, greedy};
use crate::support::*;

fn text_of(events: &[Event]) -> String {
    let pieces = events.iter().filter_map(|event| if let Event::Text(text) = event { Some(&text[..]) } else { None });
    pieces.collect()
}

#[test]
fn an_owned_reply_is_an_iterator_and_a_stream_and_gives_its_session_back() {
    let session = builder(DENSE).load().unwrap().session().unwrap();
    let options = greedy(COMPLETION_TOKENS).with_logprobs(2);
    let mut reply = session.into_completion(PROMPT.into(), options.clone());
    let events: Vec<_> = reply.by_ref().map(Result::unwrap).collect();
    let logprobs = reply.take_logprobs();
    assert_eq!((text_of(&events).as_str(), logprobs.len()), (COMPLETION, COMPLETION_TOKENS));
    assert!(logprobs.iter().all(|it| it.chosen == it.top[0] && it.top[0].1 >= it.top[1].1));

    let mut reply: OwnedReply = reply.into_session().into_completion(PROMPT.into(), options);
    let stream = async move {
        let mut events = Vec::new();
        while let Some(event) =
            poll_fn(|context| futures_core::Stream::poll_next(std::pin::Pin::new(&mut reply), context)).await
        {
            events.push(event.unwrap());
        }
        events
    };
    let events = std::thread::spawn(|| pollster::block_on(stream)).join().unwrap();
    assert_eq!(text_of(&events), COMPLETION);
    assert!(matches!(events.last(), Some(Event::Done { statistics, .. }) if statistics.cached_tokens > 0));
}

#[test]
fn an_owned_reply_reports_a_bad_request_and_stops_when_it_is_given_up() {
    let session = builder(DENSE).context(4096).load().unwrap().session().unwrap();
    let mut reply = session.into_chat(vec![Message::user("Hi")], greedy(1));
    assert!(matches!((reply.next(), reply.next()), (Some(Err(Error::Template(_))), None)));
    let mut reply = reply.into_session().into_completion(PROMPT.into(), greedy(4000).with_ignore_eos(true));
    reply.next().unwrap().unwrap();
    assert!(reply.into_session().tokens().len() < 4000);
}

#[test]
fn events_messages_and_plans_pass_through_json() {
    let model = builder(DENSE).load().unwrap();
    let events: Vec<_> = model.session().unwrap().complete(PROMPT, &greedy(1)).unwrap().map(Result::unwrap).collect();
    let sent = json!(events);
    assert_eq!((&sent[0], &sent[1]["data"]["reason"]), (&json!({"type": "text", "data": ","}), &json!("length")));
    assert_eq!(serde_json::from_value::<Vec<Event>>(sent).unwrap(), events);
    let message: Message = serde_json::from_value(json!({"role": "user", "content": "Hi"})).unwrap();
    assert_eq!((message.role, &message), (Role::User, &Message::user("Hi")));
    assert_eq!(json!(model.plan())["context"], 64);
}

#[test]
fn a_chats_tokens_are_counted_with_the_templates_variables() {
    let model = builder(DENSE).chat_template(TEMPLATE).load().unwrap();
    let (messages, options) = ([Message::user("Hi")], greedy(1).with_template_variable("name", "1234"));
    let (_, _, statistics) = finish(model.session().unwrap().chat(&messages, &options).unwrap());
    assert_eq!(model.count_tokens(&messages, &options).unwrap(), statistics.prompt_tokens);
    let longer = greedy(1).with_template_variable("name", "1234567");
    assert_eq!(model.count_tokens(&messages, &longer).unwrap(), statistics.prompt_tokens + 3);
}

#[test]
fn the_builder_shrinks_the_cache_and_tells_the_facts() {
    let host_bytes = |cache_type| builder(DENSE).cache_type(cache_type).plan().unwrap().host_bytes;
    assert!(host_bytes(CacheType::Q8_0) < host_bytes(CacheType::F16));
    assert!(matches!(builder(DENSE).hot_ratio(2.0).plan(), Err(Error::InvalidInput(_))));
    let info = builder(DENSE).info().unwrap();
    assert_eq!((info.family.as_str(), info.chat, &info), ("llama", false, builder(DENSE).load().unwrap().info()));
    assert!(emberline::catalogue().contains(&("smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct")));
}
