/* Runs one command, and turns its result into a message and an exit status. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/arguments.h"
#include "cli/help.h"
#include "cli/interrupt.h"
#include "cli/output.h"
#include "support/cleanup.h"

enum exit_status {
	EXIT_DONE,
	EXIT_FAILED,
	EXIT_USAGE,
	EXIT_UNVERIFIED,
};

/* Else a file of the store could become standard output. Using the stand-in fails with EBADF. */
static int fill_standard_descriptors(struct layerfs_error *err)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 &&
		    open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY) < 0)
			return error_errno(err, "cannot open /dev/null");
	return 0;
}

static void print_version(const struct invocation *call)
{
	struct layerfs_version version;

	layerfs_version(&version);
	if (call->json)
		print_json(json_pack("{ss sI ss}", "version", version.release, "format",
				     version.store_format, "hasher", version.hasher));
	else
		printf("layerfs %s\nstore format: %d\nhasher: %s\n", version.release,
		       (int)version.store_format, version.hasher);
}

static int dispatch(const struct invocation *call, struct layerfs_error *err)
{
	bool wants_help = option_given(call, "help");

	if (wants_help && call->command)
		help_explain(call->command);
	else if (wants_help)
		help_overview(stdout);
	else if (option_given(call, "version"))
		print_version(call);
	else if (call->command)
		return call->command->run(call, err);
	else
		return call->json ? usage_error(err, "missing command") : BAD_USAGE;
	return 0;
}

static void explain_usage(const struct command *command, const struct layerfs_error *err)
{
	if (!err->message[0]) {
		help_overview(stderr);
	} else if (!command) {
		fputs("'layerfs --help' lists the commands.\n", stderr);
	} else {
		help_usage(stderr, command);
		fprintf(stderr, "'layerfs %s --help' says more.\n", command->name);
	}
}

static bool nobody_reads_results(void)
{
	struct pollfd out = { .fd = STDOUT_FILENO };

	return poll(&out, 1, 0) > 0 && (out.revents & (POLLERR | POLLHUP));
}

static enum exit_status report_failure(const struct invocation *call, int code,
				       const struct layerfs_error *err)
{
	if (nobody_reads_results() && (code == -EPIPE || ferror(stdout)))
		die_of(SIGPIPE);
	if (err->message[0])
		print_error(err->message);
	if (interrupting_signal())
		die_of(interrupting_signal());
	if (code == BAD_USAGE) {
		explain_usage(call->command, err);
		return EXIT_USAGE;
	}
	return code == -EBADMSG ? EXIT_UNVERIFIED : EXIT_FAILED;
}

int main(int argc, char **argv)
{
	CLEANUP(invocation_free) struct invocation call = { 0 };
	struct layerfs_error err = { 0 };
	int ret = fill_standard_descriptors(&err);

	if (ret == 0)
		ret = arguments_parse(argc, argv, &call, &err);
	if (ret == 0)
		ret = dispatch(&call, &err);
	interruptible_end();
	if (call.json)
		print_json_end(ret < 0 && interrupting_signal() ? -ECANCELED : ret, err.message);
	if (ret < 0)
		flush_results(NULL);
	else
		ret = flush_results(&err);
	return ret < 0 ? (int)report_failure(&call, ret, &err) : EXIT_DONE;
}
