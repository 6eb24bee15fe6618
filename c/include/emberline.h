// Emberline's interface for C. cbindgen makes this file from c/src: see docs/c.md.

#ifndef EMBERLINE_H
#define EMBERLINE_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

// What became of a call. After any but `EMBERLINE_STATUS_OK`, `emberline_last_error` says more.
typedef enum EmberlineStatus {
  EMBERLINE_STATUS_OK = 0,
  // A null pointer, text that is not UTF-8, or a value out of range.
  EMBERLINE_STATUS_INVALID_INPUT = 1,
  // The model cannot be found, read or run.
  EMBERLINE_STATUS_MODEL = 2,
  // The conversation does not fit in the context.
  EMBERLINE_STATUS_CONTEXT_FULL = 3,
  // A budget is too small, or memory ran out.
  EMBERLINE_STATUS_MEMORY = 4,
  // The GPU failed. Free the model, and load it again.
  EMBERLINE_STATUS_DEVICE = 5,
  EMBERLINE_STATUS_CANCELLED = 6,
  // A fault in Emberline itself.
  EMBERLINE_STATUS_INTERNAL = 7,
} EmberlineStatus;

// What a callback is told.
typedef enum EmberlineEvent {
  // The next piece of the answer.
  EMBERLINE_EVENT_TEXT = 0,
  // The next piece of what the model thinks before it answers.
  EMBERLINE_EVENT_REASONING = 1,
  // The model has ended its turn. The text is empty.
  EMBERLINE_EVENT_STOP = 2,
  // The reply has reached `max_tokens`, or filled the context. The text is empty.
  EMBERLINE_EVENT_LENGTH = 3,
} EmberlineEvent;

// A switch that another thread can throw. It cannot be reset.
typedef struct EmberlineCancel EmberlineCancel;

// A loaded model. Any number of threads may chat with it at once.
typedef struct EmberlineModel EmberlineModel;

// How a reply is written. Start from `emberline_reply_options`.
typedef struct EmberlineReplyOptions {
  // The most tokens to write, or 0 for as many as the context holds.
  size_t max_tokens;
  // 0 always takes the likeliest token. A negative one is the model's own.
  float temperature;
  // A negative one is a fresh seed.
  int64_t seed;
  // A JSON Schema that the answer is held to, or null.
  const char *json_schema;
  const struct EmberlineCancel *cancel;
} EmberlineReplyOptions;

// One turn of a conversation.
typedef struct EmberlineMessage {
  // "system", "user" or "assistant".
  const char *role;
  const char *content;
} EmberlineMessage;

// `text` is `length` bytes of whole UTF-8 characters and then a zero, and lasts until the callback returns. Returning
// false cancels the reply. The callback must not throw or jump out.
typedef bool (*EmberlineCallback)(void *user_data,
                                  enum EmberlineEvent event,
                                  const char *text,
                                  size_t length);

// How to load a model. A field that is zero or null has its default.
typedef struct EmberlineLoadOptions {
  // "auto", "cpu", an adapter's index, or part of its name.
  const char *device;
  // The most bytes of VRAM to take.
  uint64_t vram_budget;
  // The most bytes of RAM to take.
  uint64_t ram_budget;
  // The tokens that a conversation and its reply may have together.
  size_t context;
  size_t threads;
  // Jinja source that replaces the model's chat template.
  const char *chat_template;
  const struct EmberlineCancel *cancel;
} EmberlineLoadOptions;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The default options of a reply.
struct EmberlineReplyOptions emberline_reply_options(void);

// Writes the model's next turn after `count` messages, and calls `callback` on this thread until it is done. Pass the
// whole conversation each time: what the cache holds of it is not computed again.
//
// # Safety
// Each pointer is null or valid, and each text ends with a zero. Null `options` are the defaults.
enum EmberlineStatus emberline_chat(const struct EmberlineModel *model,
                                    const struct EmberlineMessage *messages,
                                    size_t count,
                                    const struct EmberlineReplyOptions *options,
                                    EmberlineCallback callback,
                                    void *user_data);

// Loads a model by any name that the command line takes, and downloads it if need be. `*model` is null after a failure.
//
// # Safety
// Each pointer is null or valid, and each text ends with a zero. Null `options` are the defaults.
enum EmberlineStatus emberline_model_load(const char *name,
                                          const struct EmberlineLoadOptions *options,
                                          struct EmberlineModel **model);

// Frees a model. Null is ignored.
//
// # Safety
// `model` came from `emberline_model_load`, and no call uses it now or later.
void emberline_model_free(struct EmberlineModel *model);

struct EmberlineCancel *emberline_cancel_new(void);

// Ends every load and reply that was given this switch, within a token or a chunk of a prompt. Null is ignored.
//
// # Safety
// `cancel` came from `emberline_cancel_new`, and has not been freed.
void emberline_cancel(const struct EmberlineCancel *cancel);

// Frees a switch. Null is ignored.
//
// # Safety
// `cancel` came from `emberline_cancel_new`, and no call uses it now or later.
void emberline_cancel_free(struct EmberlineCancel *cancel);

// The message of this thread's last call that failed, or an empty one. It lasts until the thread's next call.
const char *emberline_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* EMBERLINE_H */
