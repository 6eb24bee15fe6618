//! Conversations with a model that has recurrent layers, through the public API.

use std::fs;
use std::path::Path;

use emberline::{Event, Message, Model, Reply, ReplyOptions, Session, Statistics};
use tempfile::TempDir;

use crate::library::{builder, greedy};

const FOLDER: &str = "tests/families/qwen35";
const GGUF: &str = "tests/families/qwen35/model.gguf";
/// Like Qwen's, it opens the reasoning of the new turn and shows none for the earlier ones.
const TEMPLATE: &str = "{% for message in messages %}{{ message.role }}\n{{ message.content }}{{ eos_token }}\
                        {% endfor %}assistant\n<think>{{ '\n' }}";
/// The tokens of `\n<think>\n`, in which "th" is one.
const TAIL: usize = 8;

fn with_template() -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(Path::new(FOLDER).join(name), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    folder
}

fn load(model: impl AsRef<Path>) -> Model {
    builder(model).context(512).load().unwrap()
}

/// A random model repeats itself, so its log-probabilities show more than its tokens do.
fn options(tokens: usize) -> ReplyOptions {
    let mut options = greedy(tokens);
    (options.ignore_eos, options.logprobs) = (true, Some(1));
    options
}

fn finish(mut reply: Reply) -> (String, Statistics) {
    let Some(Ok(Event::Done { statistics, .. })) = reply.by_ref().last() else { panic!("the reply has no end") };
    (format!("{:?}", reply.take_logprobs()), statistics)
}

#[test]
fn a_chat_computes_only_from_where_its_prompt_parts_from_an_earlier_one() {
    let folder = with_template();
    let model = load(folder.path());
    let ask = |session: &mut Session, messages: &[Message]| {
        let (reply, statistics) = finish(session.chat(messages, &options(6)).unwrap());
        assert_eq!(reply, finish(load(folder.path()).session().unwrap().chat(messages, &options(6)).unwrap()).0);
        (statistics.cached_tokens, statistics.prompt_tokens)
    };
    let system = Message::system("x".repeat(80));
    let mut messages = vec![system.clone(), Message::user("One?")];
    let mut session = model.session().unwrap();
    let (cached, first_prompt) = ask(&mut session, &messages);
    assert_eq!(cached, 0);
    assert_eq!(ask(&mut session, &messages).0, first_prompt - TAIL);

    messages.extend([Message::assistant("Yes."), Message::user("Two?")]);
    assert_eq!(ask(&mut session, &messages).0, first_prompt - TAIL);
    messages[3] = Message::user("Six?");
    assert_eq!(ask(&mut model.session().unwrap(), &messages).0, first_prompt - TAIL);
    assert_eq!(ask(&mut model.session().unwrap(), &[system, Message::user("Ten?")]).0, "system\n".len() + 80 + 1);
}

#[test]
fn chats_that_start_together_compute_their_system_message_once() {
    let folder = with_template();
    let model = load(folder.path());
    let mut sessions = [(); 3].map(|()| model.session().unwrap());
    let start = std::sync::Barrier::new(sessions.len());
    let ask = |session: &mut Session, question: &str| {
        let messages = [Message::system("x".repeat(400)), Message::user(question)];
        let reply = session.chat(&messages, &options(2)).unwrap();
        start.wait();
        finish(reply).1.cached_tokens
    };
    let mut cached: Vec<_> = std::thread::scope(|scope| {
        let chats = sessions.iter_mut().zip(["One?", "Two?", "Six?"]);
        let threads: Vec<_> = chats.map(|(session, question)| scope.spawn(|| ask(session, question))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    cached.sort();
    let shared = "system\n".len() + 400 + 1;
    assert_eq!(cached, [0, shared, shared]);
}

#[test]
fn more_replies_than_there_are_states_take_turns_and_are_what_they_are_alone() {
    let model = load(GGUF);
    // Some are the same, as the choices of one request are.
    let prompts = ["a", "bb", "Tom has 12", "Tom has 12", "Tom has 12", "cc", "d"];
    let mut sessions = prompts.map(|_| model.session().unwrap());
    let mut replies: Vec<_> = sessions
        .iter_mut()
        .zip(prompts)
        .map(|(session, prompt)| session.complete(prompt, &options(40)).unwrap())
        .collect();
    for reply in &mut replies {
        reply.next().unwrap().unwrap();
    }
    for (mut reply, prompt) in replies.into_iter().zip(prompts).rev() {
        assert!(reply.by_ref().all(|event| event.is_ok()));
        let alone = finish(load(GGUF).session().unwrap().complete(prompt, &options(40)).unwrap()).0;
        assert_eq!(format!("{:?}", reply.take_logprobs()), alone, "{prompt}");
    }
}

#[test]
fn a_session_that_is_rewound_or_restored_has_the_logits_of_its_tokens() {
    let (model, folder) = (load(GGUF), TempDir::new().unwrap());
    let tokens: Vec<_> = (0..150).map(|index| index * 37 % 256).collect();
    let alone = |length| load(GGUF).session().unwrap().feed(&tokens[..length]).unwrap().to_vec();
    let mut session = model.session().unwrap();
    session.feed(&tokens[..65]).unwrap();
    session.feed(&tokens[65..]).unwrap();
    for length in [150, 149, 100, 65, 3] {
        session.rewind(length);
        session.save(folder.path().join("session")).unwrap();
        let mut restored = load(GGUF).restore_session(folder.path().join("session")).unwrap();
        assert!(
            session.feed(&[]).unwrap() == alone(length) && restored.feed(&[]).unwrap() == alone(length),
            "{length}"
        );
    }
}
