#include "cli/help.h"
#include "cli/output.h"
#include "cli/prerequisites.h"

#define NAME_WIDTH 17

static const char *const verdict_names[] = {
	[VERDICT_OK] = "ok",
	[VERDICT_LIMITED] = "limited",
	[VERDICT_BROKEN] = "broken",
};

static void print_text(const char *name, const struct finding *finding)
{
	int column = printf("%-8s %-*s ", verdict_names[finding->verdict], NAME_WIDTH, name);

	print_wrapped(stdout, finding->detail, column);
	if (finding->fix)
		printf("%-8s $ %s\n", "", finding->fix);
}

static int run_doctor(const struct invocation *call, struct layerfs_error *err)
{
	json_auto_t *checks = json_array();
	bool broken = false;

	for (const struct prerequisite *check = prerequisites; check->name; check++) {
		struct finding finding = check->run();

		broken |= finding.verdict == VERDICT_BROKEN;
		if (call->json)
			json_append(&checks,
				    json_pack("{ss ss so ss?}", "name", check->name, "verdict",
					      verdict_names[finding.verdict], "detail",
					      json_text(finding.detail), "fix", finding.fix));
		else if (!call->quiet || finding.verdict != VERDICT_OK)
			print_text(check->name, &finding);
	}
	if (call->json)
		print_json(json_pack("{sO sb}", "checks", checks, "can_mount", !broken));
	return broken ? error_set(err, -ENODEV,
				  "this user cannot mount until what is broken is mended")
		      : 0;
}

const struct command doctor_command = {
	.name = "doctor",
	.group = GROUP_SERVE,
	.summary = "say what this host lacks, and how to mend it",
	.usage = "",
	.description =
		"Checks the devices, programs and kernel settings that layerfs can use, as the "
		"calling user, and prints the command that mends each shortfall. It changes "
		"nothing.\n"
		"What is limited costs a feature or speed. What is broken prevents mounting, and "
		"makes the exit status 1.",
	.example = "layerfs doctor",
	.run = run_doctor,
};
