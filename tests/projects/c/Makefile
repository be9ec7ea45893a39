# A project that needs the network, a compiler, shared mappings, locks and git.
test: check
	echo "CI=$$CI as $$(id -u) in $$(id -G)"
	./check
	git add answer.h check.c
	git -c user.name=test -c user.email=test@packages.test -c maintenance.auto=false commit --quiet --message 'Pass the test'

check: check.c answer.h
	gcc -o $@ $<

answer.h:
	/opt/wget -q http://packages.test/$@
