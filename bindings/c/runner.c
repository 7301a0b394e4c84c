// Plays the shared scenarios through gpupool.h. See ../README.md.
#include "runner.h"

#include <glob.h>
#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LINE = 256, MAX_NAMES = 64 };

static const char *const codes[] = {
    [GPUPOOL_ERR_INVALID_ARGUMENT] = "invalid_argument", [GPUPOOL_ERR_INVALID_HANDLE] = "invalid_handle",
    [GPUPOOL_ERR_OUT_OF_MEMORY] = "out_of_memory", [GPUPOOL_ERR_CONFLICT] = "conflict",
    [GPUPOOL_ERR_UNSUPPORTED] = "unsupported", [GPUPOOL_ERR_CAPTURE] = "capture",
    [GPUPOOL_ERR_TIMEOUT] = "timeout", [GPUPOOL_ERR_DEVICE] = "device",
    [GPUPOOL_ERR_FORKED] = "forked", [GPUPOOL_ERR_INTERNAL] = "internal",
};

const char *directory, *device;
int argument_count;

static int passed, failed, skipped;

static struct {
  enum { IDLE, PLAYING, FAILED } state;
  char name[MAX_LINE];
  struct { char name[MAX_LINE]; value value; } bound[MAX_NAMES];
  int bound_count;
} scenario;

static struct {
  char *words[MAX_WORDS];
  value results[MAX_WORDS];
  int result_count;
  jmp_buf exit;
  char problem[1024];
} step;

void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(step.problem, sizeof step.problem, format, arguments);
  va_end(arguments);
  longjmp(step.exit, 1);
}

void check(gpupool_status status) {
  if (status != GPUPOOL_OK) fail("%s %s", codes[status], gpupool_last_error());
}

static bool parse_number(const char *text, int64_t *number) {
  char *rest;
  *number = strtoll(text, &rest, 10);
  return *rest == '\0';
}

const char *word(int i) {
  if (i >= argument_count) fail("there are too few arguments");
  return step.words[i + 1];
}

bool word_is(int i, const char *text) { return strcmp(word(i), text) == 0; }

value argument(int i) {
  value literal = {NUMBER, 0};
  if (word_is(i, "-") || parse_number(word(i), &literal.bits)) return literal;
  for (int n = 0; n < scenario.bound_count; n++)
    if (word_is(i, scenario.bound[n].name)) return scenario.bound[n].value;
  fail("%s is not bound", word(i));
}

void give_handle(value_kind kind, void *handle) {
  if (step.result_count == MAX_WORDS) fail("there are too many results");
  step.results[step.result_count++] = (value){kind, (intptr_t)handle};
}

void give(int64_t number) { give_handle(NUMBER, (void *)(intptr_t)number); }

static int split(char *text, char *words[MAX_WORDS]) {
  int count = 0;
  for (char *w = strtok(text, " "); w && count < MAX_WORDS; w = strtok(NULL, " ")) words[count++] = w;
  return count;
}

// Ends text at the mark, and returns what follows it.
static char *cut(char *text, const char *mark) {
  char *found = strstr(text, mark);
  if (!found) return text + strlen(text);
  *found = '\0';
  return found + strlen(mark);
}

static void match_results(char *wanted) {
  char *words[MAX_WORDS];
  int count = split(wanted, words);
  if (count > step.result_count) fail("it has only %d results", step.result_count);
  for (int i = 0; i < count; i++) {
    int64_t number;
    if (parse_number(words[i], &number)) {
      if (number != step.results[i].bits) fail("result %d is %" PRId64, i + 1, step.results[i].bits);
    } else {
      if (scenario.bound_count == MAX_NAMES) fail("there are too many names");
      strcpy(scenario.bound[scenario.bound_count].name, words[i]);
      scenario.bound[scenario.bound_count++].value = step.results[i];
    }
  }
}

// Reports whether the call and its results were right. If not, step.problem says why.
static bool attempt(char *call, char *wanted) {
  if (setjmp(step.exit)) return false;
  step.result_count = 0;
  argument_count = split(call, step.words) - 1;
  perform(step.words[0]);
  match_results(wanted);
  return true;
}

static void report(const char *place, const char *problem) {
  printf("FAILED %s: %s: %s\n", scenario.name, place, problem);
  scenario.state = FAILED;
}

static void play(const char *place, const char *line) {
  if (scenario.state != PLAYING) return;
  char call[MAX_LINE];
  strcpy(call, line);
  char *code = cut(call, " ! "), *text = cut(code, " ");
  bool succeeded = attempt(call, cut(call, " -> "));
  if (succeeded && *code) {
    report(place, "it did not fail");
  } else if (!succeeded) {
    bool foreseen = *code && strncmp(step.problem, code, strlen(code)) == 0 && strstr(step.problem + strlen(code), text);
    if (!foreseen) report(place, step.problem);
  }
}

static void finish_scenario(void) {
  if (scenario.state == IDLE) return;
  resume();
  while (scenario.bound_count > 0)
    if (end(scenario.bound[--scenario.bound_count].value) != GPUPOOL_OK) report("at the end", gpupool_last_error());
  if (stall_gave_up()) report("at the end", "something waited for the stalled stream");
  ++*(scenario.state == PLAYING ? &passed : &failed);
  scenario.state = IDLE;
}

static void start_scenario(char *heading) {
  const char *foreign = strncmp(device, "cuda", 4) == 0 ? "host" : "cuda";
  const char *tags = cut(heading, " ");
  if (strstr(tags, foreign)) {
    printf("skipped %s: it needs a %s device\n", heading, foreign);
    skipped++;
    return;
  }
  strcpy(scenario.name, heading);
  scenario.state = PLAYING;
  reset_callbacks();
  play("at the start", "open - 0 0 0 -> p");
  play("at the start", "stream p -> a");
  play("at the start", "stream p -> b");
}

static void play_file(const char *path) {
  FILE *file = fopen(path, "r");
  if (!file) perror(path), exit(1);
  char row[MAX_LINE + 1];
  for (int number = 1; fgets(row, MAX_LINE, file); number++) {
    size_t length = strcspn(row, "#\n");
    while (length > 0 && row[length - 1] == ' ') length--;
    row[length] = '\0';
    if (strncmp(row, "scenario ", 9) == 0) {
      finish_scenario();
      start_scenario(row + 9);
    } else if (length > 0) {
      char place[1024];
      snprintf(place, sizeof place, "%s:%d: %s", path, number, row);
      play(place, row);
    }
  }
  finish_scenario();
  fclose(file);
}

int main(int argc, char **argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s SCENARIO_DIRECTORY\n", argv[0]), 2;
  directory = argv[1];
  device = getenv("GPUPOOL_TEST_DEVICE") ? getenv("GPUPOOL_TEST_DEVICE") : "host";
  setvbuf(stdout, NULL, _IOLBF, 0);

  gpupool_pool shared; // It keeps the CUDA context, which each scenario's pool would otherwise make anew.
  if (gpupool_default_pool(device, &shared) != GPUPOOL_OK) return fprintf(stderr, "%s\n", gpupool_last_error()), 2;

  char pattern[1024];
  snprintf(pattern, sizeof pattern, "%s/*.txt", directory);
  glob_t files = {0};
  glob(pattern, 0, NULL, &files);
  for (size_t i = 0; i < files.gl_pathc; i++) play_file(files.gl_pathv[i]);
  globfree(&files);

  gpupool_quiesce();
  printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed > 0 || passed == 0;
}
