#include "cli/interrupt.h"

#include <signal.h>

#include "support/io.h"

/* timeout and sudo can deliver one request twice. Only a later signal means "now". */
#define ECHO_NS 1000000000

static const int signals[] = { SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ };
static struct sigaction actions_before[ARRAY_SIZE(signals)];
static volatile sig_atomic_t caught;
static struct layerfs_progress *progress; /* stores use it until the program ends */
static bool catching;

void die_of(int number)
{
	signal(number, SIG_DFL);
	raise(number);
}

/* Ignored, these make the write fail, which says what was being written. */
static bool comes_of_writing(int number)
{
	return number == SIGPIPE || number == SIGXFSZ;
}

static void cancel(int number)
{
	static _Atomic uint64_t first_ns;

	if (!caught) {
		first_ns = now_ns();
		caught = number;
		layerfs_progress_cancel(progress);
	} else if (now_ns() - first_ns > ECHO_NS) {
		die_of(number);
	}
}

int interruptible_begin(const struct invocation *call, struct layerfs_progress **out,
			struct layerfs_error *err)
{
	const struct sigaction stop = { .sa_handler = cancel };
	const struct sigaction ignore = { .sa_handler = SIG_IGN };

	if (!progress && layerfs_progress_new(progress_bar_update, NULL, &progress, err) < 0)
		return -ENOMEM;
	*out = progress;
	if (catching)
		return 0;
	catching = true;
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
		sigaction(signals[i], NULL, &actions_before[i]);
		/* What nohup or a shell has set to be ignored stays so. */
		if (actions_before[i].sa_handler != SIG_IGN)
			sigaction(signals[i], comes_of_writing(signals[i]) ? &ignore : &stop, NULL);
	}
	if (!call->quiet)
		progress_bar_start(call->command->name);
	return 0;
}

void let_signals_kill(void)
{
	for (size_t i = 0; catching && i < ARRAY_SIZE(signals); i++)
		if (!comes_of_writing(signals[i]))
			sigaction(signals[i], &actions_before[i], NULL);
}

void interruptible_end(void)
{
	progress_bar_stop();
	for (size_t i = 0; catching && i < ARRAY_SIZE(signals); i++)
		sigaction(signals[i], &actions_before[i], NULL);
	catching = false;
}

int interrupting_signal(void)
{
	return caught;
}
