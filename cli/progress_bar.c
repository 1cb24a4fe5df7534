#include "cli/progress_bar.h"

#include <inttypes.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "support/io.h"
#include "support/text.h"
#include "support/thread.h"

#define SECOND_NS 1000000000L
#define TICK_NS (SECOND_NS / 5)
#define QUIET_TICKS 2 /* short work shows no bar */
#define RATE_TICKS 25 /* the rate is that of the last few seconds */
#define MAX_COLUMNS 100
#define ECHO_COLUMNS 2 /* of a Ctrl-C, after the bar */

struct sample {
	uint64_t ns, done;
};

static struct {
	const char *label;
	_Atomic uint64_t done, total;
	uint64_t done_before, total_before; /* of the work that came before this bar */
	pthread_t thread;
	sem_t stop;
	bool running;
	int drawn; /* columns; guarded by the lock of stderr */
} bar;

/* The last columns stay free, or the echo of a Ctrl-C would wrap the line. */
static int usable_columns(void)
{
	struct winsize size;

	if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) < 0 || size.ws_col == 0)
		size.ws_col = 80;
	return MAX(MIN(size.ws_col, MAX_COLUMNS) - ECHO_COLUMNS - 1, 1);
}

static void format_time_left(char *out, size_t size, uint64_t bytes, uint64_t rate)
{
	uint64_t seconds = rate ? div_round_up(bytes, rate) : UINT64_MAX;

	if (seconds >= (uint64_t)100 * 3600)
		snprintf(out, size, "-:--");
	else if (seconds >= 3600)
		snprintf(out, size, "%" PRIu64 "h%02" PRIu64, seconds / 3600, seconds / 60 % 60);
	else
		snprintf(out, size, "%" PRIu64 ":%02" PRIu64, seconds / 60, seconds % 60);
}

static void format_line(char *line, size_t size, int columns, uint64_t done, uint64_t rate)
{
	uint64_t total = bar.total - bar.total_before;
	char figures[MAX_COLUMNS], left[24], fill[MAX_COLUMNS] = "";
	double share;
	int room;

	if (total < done || total == 0) {
		snprintf(line, size, "%s %9s %9s/s", bar.label, size_text(done).text,
			 size_text(rate).text);
		return;
	}
	share = (double)done / (double)total;
	format_time_left(left, sizeof(left), total - done, rate);
	room = columns - (int)strlen(bar.label) - 2;
	room -= snprintf(figures, sizeof(figures), "%3d%% of %s %9s/s %5s left", (int)(share * 100),
			 size_text(total).text, size_text(rate).text, left);
	if (room >= 7) {
		memset(fill, '-', (size_t)room);
		memset(fill + 1, '#', (size_t)(share * (room - 2)));
		fill[0] = '[';
		fill[room - 1] = ']';
	}
	snprintf(line, size, "%s %s %s", bar.label, fill, figures);
}

static void draw(const struct sample *then, const struct sample *now)
{
	double seconds = (double)(now->ns - then->ns) / SECOND_NS;
	int columns = usable_columns();
	char line[3 * MAX_COLUMNS];

	format_line(line, sizeof(line), columns, now->done - bar.done_before,
		    (uint64_t)((double)(now->done - MIN(then->done, now->done)) / seconds));
	flockfile(stderr);
	fprintf(stderr, "\r%-*.*s", columns, columns, line);
	bar.drawn = columns;
	funlockfile(stderr);
}

static bool in_background(void)
{
	pid_t foreground = tcgetpgrp(STDERR_FILENO);

	return foreground > 0 && foreground != getpgrp();
}

static bool wait_for_tick(void)
{
	uint64_t ns = now_ns() + TICK_NS;
	struct timespec until = { (time_t)(ns / SECOND_NS), (long)(ns % SECOND_NS) };

	return sem_clockwait(&bar.stop, CLOCK_MONOTONIC, &until) < 0;
}

static void *run_bar(void *unused)
{
	struct sample samples[RATE_TICKS] = { { now_ns(), bar.done } };

	for (size_t tick = 1; wait_for_tick(); tick++) {
		struct sample now = { now_ns(), bar.done };
		bool has_begun = now.done > bar.done_before || bar.total > bar.total_before;

		if (tick >= QUIET_TICKS && has_begun && !in_background())
			draw(&samples[tick < RATE_TICKS ? 0 : tick % RATE_TICKS], &now);
		samples[tick % RATE_TICKS] = now;
	}
	return unused;
}

void progress_bar_update(void *unused, uint64_t done, uint64_t total)
{
	(void)unused;
	bar.done = done;
	bar.total = total;
}

void progress_bar_start(const char *label)
{
	if (bar.running || !isatty(STDERR_FILENO))
		return;
	bar.label = label;
	bar.done_before = bar.done;
	bar.total_before = bar.total;
	sem_init(&bar.stop, 0, 0);
	bar.running = thread_start(&bar.thread, run_bar, NULL) == 0;
}

void progress_bar_erase(void)
{
	if (bar.drawn)
		fprintf(stderr, "\r%*s\r", bar.drawn + ECHO_COLUMNS, "");
	bar.drawn = 0;
}

void progress_bar_stop(void)
{
	if (!bar.running)
		return;
	sem_post(&bar.stop);
	pthread_join(bar.thread, NULL);
	sem_destroy(&bar.stop);
	bar.running = false;
	flockfile(stderr);
	progress_bar_erase();
	funlockfile(stderr);
}
