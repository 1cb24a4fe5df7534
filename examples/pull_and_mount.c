/* What a control plane does before it starts a VM: pull_and_mount REMOTE TAG MNT */
#include <stdio.h>

#include <layerfs/mount.h>
#include <layerfs/remote.h>

int main(int argc, char **argv)
{
	const struct layerfs_pull_options lazily = { .flags = LAYERFS_PULL_LAZY };
	struct layerfs_store *store = NULL;
	struct layerfs_error error;
	int ret;

	if (argc != 4) {
		fputs("usage: pull_and_mount REMOTE TAG MNT\n", stderr);
		return 2;
	}
	ret = layerfs_store_open(NULL, &store, &error);
	if (ret == 0)
		ret = layerfs_pull(store, argv[1], argv[2], &lazily, NULL, &error);
	if (ret == 0)
		ret = layerfs_mount(store, argv[3], NULL, &error);
	if (ret == 0)
		printf("%s/tags/%s/" LAYERFS_MEMORY_FILE "\n", argv[3], argv[2]);
	else
		fprintf(stderr, "pull_and_mount: %s\n", error.message);
	layerfs_store_close(store);
	return ret < 0;
}
