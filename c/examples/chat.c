// Streams a model's reply to a question.
//
//     cargo build --release -p emberline-c
//     cc c/examples/chat.c -Ic/include -Ltarget/release -lemberline_c -o chat
//     LD_LIBRARY_PATH=target/release ./chat smollm2-360m "Why is the sky blue?" [DEVICE]

#include <stdio.h>

#include "emberline.h"

static bool print_piece(void *stream, EmberlineEvent event, const char *text, size_t length) {
    if (event == EMBERLINE_EVENT_TEXT) {
        fwrite(text, 1, length, stream);
    } else if (event != EMBERLINE_EVENT_REASONING) {
        fputc('\n', stream);
    }
    return fflush(stream) == 0;
}

int main(int count, char **arguments) {
    if (count < 3) {
        fputs("usage: chat MODEL QUESTION [DEVICE]\n", stderr);
        return 2;
    }
    EmberlineLoadOptions loading = {.device = count > 3 ? arguments[3] : NULL};
    EmberlineModel *model;
    EmberlineStatus status = emberline_model_load(arguments[1], &loading, &model);
    if (status == EMBERLINE_STATUS_OK) {
        EmberlineMessage question = {.role = "user", .content = arguments[2]};
        EmberlineReplyOptions options = emberline_reply_options();
        options.max_tokens = 100;
        options.temperature = 0;
        status = emberline_chat(model, &question, 1, &options, print_piece, stdout);
    }
    if (status != EMBERLINE_STATUS_OK) {
        fprintf(stderr, "error: %s\n", emberline_last_error());
    }
    emberline_model_free(model);
    return status != EMBERLINE_STATUS_OK;
}
